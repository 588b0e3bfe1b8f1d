//! The stored format: what apply keeps on children and owners. Every later release must read it as it is. No I/O.

pub(crate) mod altered;
mod gzip;
pub(crate) mod identity;
pub(crate) mod owner;
pub(crate) mod record;
pub(crate) mod secret;
pub(crate) mod stage;
