//! A job that was submitted to a site, and that an agent has started on its node.

pub mod claim;
pub mod copies;
pub mod heartbeat;
pub(crate) mod helper;
mod limits;
pub mod placed;
mod user;

pub use user::User;
