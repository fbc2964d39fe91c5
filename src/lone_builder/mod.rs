//! What `doctor --boot` and `bake` need to make one builder beside a running manager, and to be rid of it.

mod interruption;
mod naming;
mod services;

pub use interruption::Interruptions;
pub use naming::pool_named;
pub use services::TrialServices;
