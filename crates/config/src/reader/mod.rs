//! Reads TOML in any letter case, and notes each mistake with its line.

pub(crate) mod findings;
pub(crate) mod options;
pub(crate) mod table;
pub(crate) mod vocabulary;
