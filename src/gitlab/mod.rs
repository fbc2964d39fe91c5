//! GitLab's runner API.

mod server;

pub use server::Server;
