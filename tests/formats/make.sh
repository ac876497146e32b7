#!/usr/bin/env bash
# Has the `relume` on the PATH write a sample of each stored format into the current folder, on a host of its own.
# Samples are never replaced: a new version of a format gets a new one beside the old. It needs root.
set -euo pipefail
(($$ == 1)) || exec unshare --pid --fork --kill-child --net --uts --mount-proc env -i PATH="$(dirname "$(command -v relume)"):/usr/bin:/usr/sbin" bash "$0"
out=$PWD
hostname n1 && ip link set lo up && mount -t tmpfs none /srv && cd /srv
await() { until "$@" > /dev/null 2>&1; do sleep 0.1; done; }
cat > job.toml << 'END'
command = ["sh", "-c", "echo saved > state.1; sleep 60"]
checkpoint.path = "state.*"
END

relume up --state-dir up --socket socket --allow-root-jobs --interval 500ms &
await relume status --url 127.0.0.1:9470
relume submit job.toml --deadline 87000h --url 127.0.0.1:9470 --token-file up/operator.token
await sh -c 'relume events --json --url 127.0.0.1:9470 | grep checkpoint_stored'
kill $! && wait $!
cp .relume/*/1/journal.jsonl "$out"
python3 -c 'import sqlite3; sqlite3.connect("up/journal.sqlite").execute("PRAGMA wal_checkpoint(TRUNCATE)")'
mkdir "$out/up" && cp -r up/{journal.sqlite,history,store,jobs} "$out/up"

cat > relume.toml << 'END'
mode = "observe"
listen = "127.0.0.1:9470"
key_file = "up/cluster.key"
token_file = "up/operator.token"
kafka = { brokers = "127.0.0.1:1", topic_prefix = "relume" }
END
relume agent --config relume.toml --state-dir agent --socket socket &
await test -s agent/nodes/n1/spool/frames/000000000001
sleep 2
mkdir "$out/spool" && cp agent/nodes/n1/spool/frames/000000000001 "$out/spool"
