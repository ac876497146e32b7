#!/usr/bin/env bash
# Measures, with default settings and two-rank LAMMPS on three hosts in namespaces: how long a job is down after a power
# cut, how long the site has no controller after that is killed, and what a migration costs.
#
#   tests/services/with-kafka.sh lab/failover.sh RELUME [ROUNDS]
#
# It needs an otherwise idle machine.
set -euo pipefail
relume=$(realpath "$1") rounds=${2:-5} repo=$(realpath "$(dirname "$0")/..")
# shellcheck source=tests/services/mpi-env.sh
. "$repo/tests/services/mpi-env.sh"
# shellcheck source=lab/watching.sh
. "$repo/lab/watching.sh"
work=$(mktemp -d)
declare -A pids
trap '{ kill -KILL "${pids[@]}"; wait; } 2> /dev/null || true; rm -rf "$work"' EXIT
cd "$work"

site=(--config site/relume.toml)
"$relume" init site --kafka "$RELUME_TEST_KAFKA" --store store --mode auto --allow-root-jobs > /dev/null
sed -i '1i collectors = ["127.0.0.1:9470", "127.0.0.1:9471"]' site/relume.toml
# The rounds come far closer together than a real node's faults, and would set off the guards.
printf '\n[guards]\ncooldown = "1s"\nmax_drained_nodes = 0\n' >> site/relume.toml
mkdir job
endless_melt job

hosts=0
start_host() {
    rm -rf "disk-$1" && cp -r job "disk-$1"
    hosts=$((hosts + 1))
    "$repo/tests/services/host.sh" "$hosts" "disk-$1" job "$relume" agent "${site[@]}" --node "$1" --state-dir "$1" 2> "$1.log" &
    pids[$1]=$!
    disown
}
start_collector() {
    "$relume" collector "${site[@]}" --state-dir "c$1" --listen "127.0.0.1:$1" 2> "c$1.log" &
    pids[$1]=$!
    disown
}
events() { "$relume" events --json "${site[@]}" 2> /dev/null | grep "\"event\":\"$1\""; }
count() { events "$1" | wc -l; }
# The field $2 of the last event called $1.
last() { events "$1" | tail -n 1 | sed -E "s/.*\"$2\":\"?([^\",}]*).*/\1/"; }
has_more() { (($(count "$1") > $2)); }
await_more() { await has_more "$@"; }
is_calm() { (($("$relume" status --json "${site[@]}" | grep -o '"peers_answering":2' | wc -l) == 3)); }
await_calm() {
    await is_calm
    await_more checkpoint_stored "$(count checkpoint_stored)"
    # So that faults fall anywhere between two heartbeats.
    sleep "0.$((RANDOM % 10))"
}
since() { awk -v from="$2" -v to="$(date -d "$(last "$1" time)" +%s.%N)" 'BEGIN { printf "%.1f\n", to - from }'; }
summary() { sort -n "$2" | awk -v what="$1" '{ all[NR] = $1 } END { printf "%-58s median %s, most %s\n", what, all[int((NR + 1) / 2)], all[NR] }'; }

for port in 9470 9471; do start_collector $port; done
for node in n1 n2 n3; do start_host $node; done
await "$relume" submit job/melt.toml "${site[@]}"

for ((round = 0; round < rounds; round++)); do
    await_calm
    node=$(last attempt_started node) attempts=$(count attempt_started) at=$(date +%s.%N)
    kill -KILL "${pids[$node]}"
    await_more attempt_started "$attempts"
    since attempt_started "$at" >> power
    start_host "$node"

    await_calm
    port=$(last controller_elected collector) terms=$(count controller_elected) at=$(date +%s.%N)
    kill -KILL "${pids[${port##*:}]}"
    await_more controller_elected "$terms"
    since controller_elected "$at" >> controller
    start_collector "${port##*:}"

    await_calm
    asked=$(awk '$1 ~ /^[0-9]+$/ && NF == 5 { step = $1 } END { print step }' "disk-$(last attempt_started node)/log.lammps")
    at=$(date +%s.%N)
    "$relume" migrate melt --wait "${site[@]}" > /dev/null
    since attempt_started "$at" >> migration
    resumed=$(last attempt_started checkpoint | sed -E 's/.*\.([0-9]+)\.rst/\1/')
    echo $((asked > resumed ? asked - resumed : 0)) >> lost
    stopped=$(last attempt_ended step)
    echo $((stopped > resumed ? stopped - resumed : 0)) >> repeated
done

summary "Seconds from a power cut to the next attempt:" power
summary "Seconds from a killed controller to the next term:" controller
summary "Seconds from a request to migrate to the next attempt:" migration
summary "Steps from before that request that were lost:" lost
summary "Steps between its save and its stop, which are repeated:" repeated
