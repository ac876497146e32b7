//! The types that cross a wire or a disk: ids, frames, events, commands, the job file and the site's settings.

pub mod cgroup_unit;
pub mod command;
pub mod config;
pub mod counters;
pub mod event;
mod expiry;
pub mod facts;
pub mod frame;
pub mod health;
pub mod id;
pub mod indices;
pub mod job_file;
pub mod power;
pub mod quota;
pub mod sample;
pub mod settings_file;
pub mod signal;
pub mod submission;
pub mod text;
pub mod units;
