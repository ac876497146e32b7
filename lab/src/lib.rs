//! Real processes to practise on: a synthetic job, and faults to put beside it or into it.

pub mod inject;
pub mod load;
mod strain;
