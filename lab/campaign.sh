#!/usr/bin/env bash
# Records real programs under injected faults, as a data set for `relume train` and `relume evaluate`.
#
#   lab/campaign.sh RELUME OUT
#
# It takes ten minutes, and needs an otherwise idle machine with two CPUs or more, LAMMPS, Open MPI and Python 3.
# The injector writes the labels.
set -euo pipefail
relume=$(realpath "$1") out=$(realpath -m "$2") repo=$(realpath "$(dirname "$0")/..")
# shellcheck source=tests/services/mpi-env.sh
. "$repo/tests/services/mpi-env.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$repo/examples/lammps/in.melt" "$work"
cd "$work"
PATH=$(dirname "$relume"):$PATH
export XDG_STATE_HOME=$work

cat > churn.py <<'PY'
# Builds up and drops lists of many sizes, as a garbage-collected program does.
import random
while True:
    rows = [[random.random() for _ in range(1000)] for _ in range(random.randint(100, 3000))]
    sum(map(sum, rows))
    del rows
PY
cat > warm.py <<'PY'
# Fills a cache that levels off, and then takes a large buffer now and then.
import math, time
cache, began = [], time.monotonic()
while True:
    age = time.monotonic() - began
    while len(cache) < 400 * (1 - math.exp(-age / 0.4)) + 150 * (age // 4):
        cache.append(b"x" * 2**20)
    sum(range(10**5))
PY

load="relume load --steps 1000000"
declare -A apps=(
    [lammps]="taskset -c 0,1 mpirun -np 2 lmp -in in.melt -var steps 1000000"
    [serial]="taskset -c 0 lmp -in in.melt -var steps 1000000"
    [ranks]="taskset -c 0,1 $load --cpu 1"
    [crowd]="taskset -c 0,1 $load --cpu 1 --ranks 6"
    [light]="taskset -c 0 $load --cpu 0.03"
    [gzip]="taskset -c 0 sh -c 'gzip < /dev/urandom'"
    [forks]="taskset -c 0 sh -c 'while :; do seq 300000 | sort -r | cksum; done'"
    [churn]="taskset -c 0 python3 churn.py"
    [warm]="taskset -c 0 python3 warm.py"
    [full]="$load --cpu 1 --step-time 500ms --ranks $(nproc)"
    [idle]="sleep 1000"
)

# `beside` and `blip` do the job no lasting harm, so they are not labelled.
hog="relume inject cpu_contention --for 5s"
leak="relume inject memory_leak --labels \$labels"
declare -A faults=(
    [none]="sleep 5"
    [hog]="taskset -c 0 $hog --labels \$labels"
    [half]="taskset -c 0 $hog --share 0.6 --labels \$labels"
    [hogs]="taskset -c 0,1 $hog --threads 4 --labels \$labels"
    [roam]="$hog --labels \$labels"
    [beside]="taskset -c 1 $hog"
    [blip]="for n in 1 2 3; do taskset -c 0 relume inject cpu_contention --for 400ms; sleep 1.3; done"
    [drip]="$leak --for 8s --rate 50MiB"
    [gush]="$leak --for 6s --rate 200MiB"
    [steps]="$leak --for 12s --rate 60MiB --every 700ms"
)

# record SUBJECT APP FAULT: four healthy seconds, the fault, and three more. A job is recorded by `relume run`, with a
# leak inside it and a hog outside. A node is recorded by `relume up`, with no job on it.
record() {
    local subject=$1 app=${apps[$2]} fault="sleep 4; ${faults[$3]}; sleep 3" run=$out/runs/$1-$2-$3 pids=()
    export labels=$run/labels.csv
    echo "$run"
    mkdir -p "$run"
    rm -f over
    if [ "$subject" = node ]; then
        relume up --interval 100ms --state-dir "$run" --listen 127.0.0.1:0 --socket "$work/socket" 2> /dev/null &
        pids+=($!)
        timeout 60 sh -c "exec $app" < /dev/null > /dev/null 2>&1 &
    else
        [[ $fault != *memory_leak* ]] || app="sh -c '($fault; touch over) & exec \"\$@\"' - $app" fault=
        relume run --no-agent --observe --interval 100ms --memory-limit 4GiB --state-dir "$run" \
            -- sh -c "exec $app" < /dev/null > /dev/null 2>&1 &
    fi
    pids+=($!)
    sh -c "${fault:-until [ -e over ]; do sleep 0.5; done}"
    kill "${pids[@]}"
    wait "${pids[@]}" || true
}

for pair in lammps:{none,hog,hogs,half,blip,drip,steps} serial:{none,hog,half,beside,gush} ranks:{none,hog,roam,blip} \
    crowd:{none,hogs,drip} light:{none,beside,steps} gzip:{hog,beside,drip} forks:{none,hog,beside} \
    churn:{none,half,beside,gush} warm:{none,hog,beside}; do
    record job "${pair%:*}" "${pair#*:}"
done
for pair in full:{none,roam,hogs,blip} serial:none idle:{beside,drip} churn:none; do
    record node "${pair%:*}" "${pair#*:}"
done
