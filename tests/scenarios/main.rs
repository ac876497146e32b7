//! End-to-end scenarios through the built binaries.
//!
//! Those in `kafka` and `lammps` need real services, and `tests/services/run.sh` runs them. The others need nothing.

mod commands;
mod diagnosis;
mod harness;
mod kafka;
mod lammps;
mod recovery;
mod requests;
mod site;
