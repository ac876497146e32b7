//! What to practise on: a synthetic job, faults to put beside it or into it, and simulations.

pub mod cluster;
pub mod inject;
pub mod load;
pub mod parsers;
mod strain;
pub mod topology;
pub mod traces;
