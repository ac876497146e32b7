#!/usr/bin/env bash
# Runs two agents and two collectors at a 100 ms interval while jobs come and go, and kills a job, a runner or a daemon every
# few seconds. It fails unless every job ends with the right result, and memory, descriptors and disk stay flat.
#
#   lab/soak.sh [MINUTES]
set -Eeuo pipefail
# shellcheck source=lab/measuring.sh
. "$(dirname "$0")/measuring.sh"
seconds=$((60 * ${1:-30})) config=(--config site/relume.toml)
new_site
printf '[guards]\ncooldown = "1s"\nmax_actions_per_hour = 100000\n[users]\njournal_per_hour = "10GiB"\n' >> site/relume.toml
declare -A pids
# Runners outlive their agents.
runners() { grep -lzx "XDG_STATE_HOME=$work" /proc/[0-9]*/environ 2> /dev/null | cut -d/ -f3; }
# shellcheck disable=SC2016 # It is expanded when it is run.
undo='stop; kill -KILL $(runners)'
trap 'echo "line $LINENO failed" >&2' ERR
launch() {
    case $1 in
        c*) start "$1" relume collector "${config[@]}" --state-dir "$1" --listen "127.0.0.1:$((9469 + ${1#c}))" --history-limit 4MiB ;;
        *) start "$1" relume-agent "${config[@]}" --node "$1" --state-dir "$1" --socket "$1.socket" --peer-listen 127.0.0.1:0 --interval 100ms --slots 5 ;;
    esac
    pids[$1]=$!
}
# The first two are never killed, so that any growth shows. Only the controller has metrics of nodes and jobs.
launch c1
await reaches "$api" relume_controller_term 1
for daemon in n1 c2 n2; do launch "$daemon"; done
await reaches "$api" relume_node_up 2
relume load --steps 300 --step-time 1us --result expected > /dev/null

# submit NUMBER STEP_TIME
submit() {
    mkdir -p "jobs/$1"
    cat > "jobs/$1/job.toml" << END
name = "job$1"
command = ["relume", "load", "--steps", "300", "--step-time", "$2", "--cpu", "0.01", "--checkpoints", "ck", "--checkpoint-every", "30", "--result", "result"]
max_restarts = 20
checkpoint = { path = "ck/state.*", request = { signal = "USR1" } }
progress = { pattern = '^step (\d+)', total = 300 }
END
    relume submit "jobs/$1/job.toml" "${config[@]}" > /dev/null 2>&1
}

# Some process that has one of the jobs' folders as its own: a rank or a whole attempt; or with "runner", that one's runner.
kill_some() {
    local pid
    pid=$(find /proc -maxdepth 2 -name cwd -lname "$work/jobs/*" 2> /dev/null | cut -d/ -f3 | shuf -n 1) || true
    while [ "$1" = runner ] && ((${pid:-0} > 1)) && [ "$(cat "/proc/$pid/comm" 2> /dev/null)" = relume ]; do
        pid=$(awk '{ print $4 }' "/proc/$pid/stat" 2> /dev/null) || true
    done
    [ "$1" != runner ] || [ "$(cat "/proc/$pid/comm" 2> /dev/null)" = relume-runner ] || return 0
    if kill -KILL "$pid" 2> /dev/null; then kills=$((kills + 1)); fi
}

relaunch() {
    kill -KILL "${pids[$1]}"
    wait "${pids[$1]}" 2> /dev/null || true
    launch "$1"
    kills=$((kills + 1))
}

note() { for daemon in c1 n1; do
    echo "$daemon $SECONDS $(mib "${pids[$daemon]}" VmRSS) $(find "/proc/${pids[$daemon]}/fd" -type l | wc -l) $(du -sk --exclude 'journal.sqlite*' "$daemon" 2> /dev/null | cut -f1 || true)"
done >> usage; }

jobs=0 kills=0 SECONDS=0
while ((SECONDS < seconds)); do
    # A collector remembers its last 1,000 finished jobs. Most jobs are brief, so that it has as many within ten minutes.
    for ((room = 10 - $(metric "$api" 'relume_jobs{'); room > 0; room--)); do
        jobs=$((jobs + 1))
        submit "$jobs" "$( ((jobs % 8)) && echo 1ms || echo 30ms)"
    done
    case $((RANDOM % 40)) in
        0) relaunch n2 ;;
        9) ((RANDOM % 2)) || relaunch c2 ;;
        1 | 2) kill_some runner ;;
        3 | 4 | 5 | 6 | 7 | 8) kill_some process ;;
    esac
    note
    sleep 1
done
has_ended() { (($(metric "$api" 'relume_jobs{') == 0)); }
await has_ended
right=$(for job in jobs/*; do ! cmp -s expected "$job/result" || echo; done | wc -l)
succeeded=$(relume events --json "${config[@]}" | grep '"job_finished"' | grep -c '"outcome":"succeeded"' || true)
echo "$jobs jobs, $kills kills: $succeeded succeeded, $right with the right result; the journal has $(du -ck c1/journal.sqlite* | tail -n 1 | cut -f1) KiB"
# The peak in the last third, against that in the second: the first is for caches to fill.
awk -v third=$((seconds / 3)) '$2 >= third { part = $2 >= 2 * third; for (i = 3; i <= 5; i++) if ($i > peak[$1, part, i]) peak[$1, part, i] = $i; daemons[$1] }
    END { split("RSS in MiB,descriptors,disk in KiB", names, ","); split("1 8 512", slack)
        for (d in daemons) for (i = 3; i <= 5; i++) {
            grows = peak[d, 1, i] > 1.03 * peak[d, 0, i] + slack[i - 2]; failed += grows
            printf "%s, %s: %s, then %s%s\n", d, names[i - 2], peak[d, 0, i], peak[d, 1, i], grows ? " GROWS" : "" }
        exit failed }' usage
((right == jobs && succeeded == jobs))
