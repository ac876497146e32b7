#!/usr/bin/env bash
# The slower tier of tests, which CI skips: the scenarios `slow::`, for applications that take long to install. It
# installs what is missing. An argument picks some of them, as in: tests/services/slow.sh slow::cp2k
set -euo pipefail
cd "$(dirname "$0")/../.."
. tests/services/mpi-env.sh
cache=${XDG_CACHE_HOME:-$HOME/.cache}/relume
as_root=()
((EUID == 0)) || as_root=(sudo)

missing=()
for pair in icoFoam:openfoam cp2k.popt:cp2k mpirun:openmpi-bin; do
    command -v "${pair%:*}" > /dev/null || missing+=("${pair#*:}")
done
if ((${#missing[@]})); then
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

if [ ! -x "$cache/bin/python-for-openmm" ]; then
    rm -rf "$cache/openmm"
    micromamba create -y -q -p "$cache/openmm" --override-channels -c conda-forge python=3.12 pip
    # conda-forge's OpenMM would bring CUDA's libraries with it.
    "$cache/openmm/bin/python" -m pip install -q --root-user-action ignore openmm
    mkdir -p "$cache/bin"
    ln -sf "$cache/openmm/bin/python" "$cache/bin/python-for-openmm"
fi

PATH=$cache/bin:$PATH exec cargo test --workspace --test scenarios -- --ignored "${@:-slow::}"
