//! The cloud as the manager sees it.

mod shape;

pub use shape::{Bucket, Shape, SigningKey};
