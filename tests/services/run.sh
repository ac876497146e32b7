#!/usr/bin/env bash
# The second tier of tests: the scenarios that need real LAMMPS and Apache Kafka. A missing service fails them.
# Arguments go to the test binary, as in: tests/services/run.sh lammps::leak
set -euo pipefail
cd "$(dirname "$0")/../.."
. tests/services/mpi-env.sh
export PATH=${XDG_CACHE_HOME:-$HOME/.cache}/relume/bin:$PATH
exec tests/services/with-kafka.sh cargo test --workspace --test scenarios -- --ignored --test-threads 1 "$@"
