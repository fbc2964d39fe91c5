//! Turns `config.toml` into validated settings.

mod settings;

pub use settings::*;
