//! The labels and annotations that apply stores on children and owners. Every later release must be able to read them.
//! This module does no I/O.

pub(crate) mod altered;
mod gzip;
pub(crate) mod identity;
pub(crate) mod owner;
pub(crate) mod record;
pub(crate) mod secret;
mod short_deflate;
pub(crate) mod stage;
