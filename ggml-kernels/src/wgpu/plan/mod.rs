//! Which kernel runs and what it allocates, as pure functions of the adapter and of shapes. The launchers follow these
//! plans, and the dry run adds up their bytes.

pub mod card;
mod footprint;
pub mod layout;
pub mod linear;
pub mod settings;
