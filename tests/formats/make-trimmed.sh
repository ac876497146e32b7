#!/usr/bin/env bash
# Has the `relume` on the PATH write trimmed.sqlite.gz into the current folder, as make.sh does its samples. The journal's
# snapshot has a finished job, one that has been restarted and runs, a queued one, a drain and a silence.
set -euo pipefail
(($$ == 1)) || exec unshare --pid --fork --kill-child --net --uts --mount-proc env -i PATH="$(dirname "$(command -v relume)"):/usr/bin:/usr/sbin" bash "$0"
out=$PWD
hostname n1 && ip link set lo up && mount -t tmpfs none /srv && cd /srv
await() { until "$@" > /dev/null 2>&1; do sleep 0.1; done; }
site() { relume "$@" --url 127.0.0.1:9470 --token-file up/operator.token; }
has() { site events --json | grep -q "$1"; }
lacks() { site status && ! has "$1"; }
echo 'command = ["sleep", "1"]' | tee finished.toml > queued.toml
cat > running.toml << 'END'
command = ["sh", "-c", "[ -e state.1 ] && exec sleep 600; echo saved > state.1; sleep 4; exit 1"]
checkpoint.path = "state.*"
END

relume up --state-dir up --socket socket --allow-root-jobs --slots 1 --journal-age 20s &
await site submit finished.toml
await has job_finished
site submit running.toml --deadline 87000h
await has '"attempt":2'
site submit queued.toml
site silence --kind cpu_contention --for 300d
site drain n1
site pause
await lacks '"action":"drain"'
kill $! && wait $!
python3 -c 'import sqlite3; sqlite3.connect("up/journal.sqlite").execute("PRAGMA wal_checkpoint(TRUNCATE)")'
gzip -9n < up/journal.sqlite > "$out/trimmed.sqlite.gz"
