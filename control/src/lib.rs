//! What a site knows and decides, with no clock, file or socket.
//!
//! [`cluster`] folds the journal into the cluster's state, and the [`controller`] decides on that and on what the nodes
//! report. [`admission`] and [`webhook`] turn what people and alerts ask for into events. [`status`] only reads.

pub mod admission;
pub mod cluster;
pub mod controller;
pub mod hash;
pub mod health;
pub mod pace;
pub mod predictors;
pub mod status;
#[doc(hidden)]
pub mod testing;
pub mod thinning;
pub mod webhook;
