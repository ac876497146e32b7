//! What calls for an action. Each policy keeps its own state, and hands what it wants to the action tracker.

mod adoptions;
mod ages;
pub mod alerts;
mod comparisons;
mod drains;
pub mod findings;
pub mod incidents;
mod leaks;
pub mod peers;
mod planning;
mod proposals;
pub mod requests;
mod strains;
mod takeover;

pub use adoptions::Adoptions;
pub use ages::FindingAges;
pub use comparisons::Comparisons;
pub use drains::Drains;
pub use planning::Planner;
pub use strains::Strains;
pub use takeover::{Takeovers, order_cancel};
