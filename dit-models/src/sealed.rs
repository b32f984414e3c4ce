//! Keeps the models' traits to this crate's types, so that they can gain methods.

pub trait Sealed {}
