//! Scenarios for applications that are too large for CI to install. `tests/services/slow.sh` runs them.

mod cp2k;
mod openfoam;
mod openmm;
