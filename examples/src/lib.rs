//! Example operators.

pub mod apply_set;
pub mod copier;
pub mod etcd_users;
pub mod explore;
pub mod node_manager;
mod program;
pub mod quickstart;
pub mod summary;
pub mod website;

use program::run;
