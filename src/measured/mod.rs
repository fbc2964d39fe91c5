//! The private parts that `benches/` measures or has to speak to.

pub mod protocol;
