//! Clients, caches and controllers on a healthy server.

mod cache;
mod chain;
mod client;
mod dependencies;
mod errors;
mod factory;
mod generating;
mod options;
mod related;
mod removal;
mod remove;
mod scope;
mod status;
mod unheard;
mod workers;
