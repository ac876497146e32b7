#!/usr/bin/env bash
# Measures what `relume run` costs beside two-rank LAMMPS, and how soon a crashed job runs again. Each figure stands
# beside a peer's from the same run.
#
#   lab/benchmark.sh RELUME [SECONDS]
#
# It needs an otherwise idle machine, LAMMPS, Open MPI and sysstat.
set -euo pipefail
relume=$(realpath "$1") seconds=${2:-60} repo=$(realpath "$(dirname "$0")/..")
# shellcheck source=tests/services/mpi-env.sh
. "$repo/tests/services/mpi-env.sh"
# shellcheck source=lab/watching.sh
. "$repo/lab/watching.sh"
work=$(mktemp -d) pids=()
trap '((${#pids[@]} == 0)) || { kill "${pids[@]}"; wait; } || true; rm -rf "$work"' EXIT
cd "$work"
export XDG_STATE_HOME=$work

has_lines() { (($(wc -l < "$1") >= $2)); }

endless_melt .
"$relume" run melt.toml --no-agent --events events < /dev/null > /dev/null 2>&1 &
pids+=($!)
pidstat -urd 1 > /dev/null &
pids+=($!)
await grep -q checkpoint_completed events
before=("$(cpu_nanos "${pids[0]}")" "$(cpu_nanos "${pids[1]}")")
sleep "$seconds"
awk -v s="$seconds" -v ours=$(($(cpu_nanos "${pids[0]}") - before[0])) -v peer=$(($(cpu_nanos "${pids[1]}") - before[1])) \
    -v rss="$(mib "${pids[0]}" VmHWM)" -v n="$(find /proc -maxdepth 1 -name '[0-9]*' | wc -l)" \
    'BEGIN { printf "CPU over %d s, %d processes: relume run %.3f%% of a core (peak RSS %.0f MiB), pidstat -urd 1 %.3f%%, ratio %.2f\n",
        s, n, ours / s / 1e7, rss, peer / s / 1e7, ours / peer }'
kill "${pids[@]}"
wait || true

# The job leaves a new checkpoint and a child at each start, and notes when it started.
cat > job.sh <<'JOB'
echo "$$ $EPOCHREALTIME" >> "$1"
echo data > "$1.$(wc -l < "$1").ck"
sleep 2 &
trap 'kill $!; exit 0' TERM
wait
JOB

# Kills the job that writes to $1 twenty times, and prints the median and the longest time to its next start, in ms.
restarts() {
    for round in $(seq 20); do
        await has_lines "$1" "$round"
        sleep 0.5
        read -r pid _ < <(tail -n 1 "$1")
        killed=$EPOCHREALTIME
        kill -KILL "$pid"
        await has_lines "$1" $((round + 1))
        tail -n 1 "$1" | awk -v killed="$killed" '{ print ($2 - killed) * 1000 }'
    done | sort -n | awk 'NR == 10 { median = $1 } END { print median, $1 }'
}
"$relume" run --no-agent --checkpoint 'ours.*.ck' -- bash job.sh ours < /dev/null > /dev/null 2>&1 &
pids=($!)
read -r ours ours_longest < <(restarts ours)
kill "${pids[@]}"
wait || true
(until bash job.sh peer; do :; done) > /dev/null 2>&1 &
read -r peer peer_longest < <(restarts peer)
pids=("$(tail -n 1 peer | cut -d' ' -f1)")
awk -v a="$ours" -v b="$ours_longest" -v c="$peer" -v d="$peer_longest" 'BEGIN {
    printf "From kill -9 to the next start: relume run %.1f ms (longest of 20: %.1f), a shell loop %.1f ms (%.1f), ratio %.1f\n",
        a, b, c, d, a / c }'
