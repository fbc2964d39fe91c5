//! Fakes of GitLab and Google Cloud, for `spotrunner demo` and the tests.
//!
//! They know the real services' wire formats and nothing of the manager. Each serves from a thread
//! of its own until it is dropped, so callers need no async runtime.

mod account;
pub mod compute;
mod faults;
pub mod gitlab;
mod google;
mod governance;
mod rights;
mod server;
mod sign_blob;
mod skus;
mod storage;

pub use account::Account;
pub use google::Google;
pub use rights::{Rights, Terms};
pub use server::Server;
pub use storage::Storage;
