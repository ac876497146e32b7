//! End-to-end scenarios through the built binaries.
//!
//! Those that are marked as ignored need root or real services, and `tests/services/run.sh` runs them. The others need nothing.

mod applications;
mod brokers;
mod by_hand;
mod cluster;
mod commands;
mod criu;
mod diagnosis;
mod endings;
mod faults;
mod files;
mod formats;
mod gpus;
mod harmless;
mod harness;
mod hosts;
mod installed;
mod journal;
mod kafka;
mod lammps;
mod looking;
mod members;
mod outages;
mod own_checkpoint;
mod pages;
mod pauses;
mod plans;
mod ranks;
mod recovery;
mod rehearsals;
mod requests;
mod resume_checks;
mod second_day;
mod security;
mod site;
mod slow;
mod slurm;
mod stack;
mod structure;
mod submitted;
mod teaching;
mod unedited;
mod unedited_gromacs;
mod unedited_lammps;
mod unedited_python;
