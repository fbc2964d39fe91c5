//! How commands run and print.

pub mod online;
pub mod table;
