//! Computation with no clock, socket or process. Samples become [`signals`], signals become [`features`], and the
//! [`diagnoser`] turns those into findings with the [`model`]. Live operation, replay and training share each step.
//! [`cadence`], [`forecast`] and [`queue`] are the policies that the controller and the simulators share.

pub mod cadence;
pub mod diagnoser;
pub mod evaluation;
pub mod features;
pub mod forecast;
pub mod history;
mod hold;
pub mod model;
pub mod novelty;
pub mod queue;
pub mod ranks;
pub mod recording;
pub mod signals;
pub mod site;
#[cfg(test)]
mod testing;
pub mod topology;
