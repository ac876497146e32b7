# shellcheck shell=bash
# Waiting for processes, and reading what they use.

await() {
    local deadline=$((SECONDS + 600))
    until "$@" > /dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "this never held: $*" >&2; exit 1; }
        sleep 0.05
    done
}

# The process's CPU clock, which also counts threads that have ended.
cpu_nanos() { python3 -Sc "import time; print(time.clock_gettime_ns(~$1 << 3 | 2))"; }
mib() { awk -v key="$2:" '$1 == key { printf "%.1f", $2 / 1024 }' "/proc/$1/status"; }

# endless_melt FOLDER: the LAMMPS example, without an end.
endless_melt() {
    local example
    example=$(dirname "${BASH_SOURCE[0]}")/../examples/lammps
    cp "$example/in.melt" "$1"
    sed 's/"in.melt"\]/"in.melt", "-var", "steps", "100000000"]/; /^total/d' "$example/melt.toml" > "$1/melt.toml"
}
