#!/usr/bin/env bash
# Has the `relume` on the PATH run a local job and a submitted one until each has saved, on a host of its own. What a
# power cut would then leave of /srv goes into unfinished.tar.gz in the current folder. It needs root.
set -euo pipefail
(($$ == 1)) || exec unshare --pid --fork --kill-child --net --uts --mount-proc env -i PATH="$(dirname "$(command -v relume)"):/usr/bin:/usr/sbin" bash "$0"
out=$PWD
hostname n1 && ip link set lo up && mount -t tmpfs none /srv && cd /srv
await() { until "$@" > /dev/null 2>&1; do sleep 0.1; done; }
mkdir local submitted
tee local/job.toml > submitted/job.toml << 'END'
command = ["sh", "-c", 'test -z "$RELUME_CHECKPOINT" || exec cp "$RELUME_CHECKPOINT" result; echo saved > state.1; sleep 600']
checkpoint.path = "state.*"
END

relume run --no-agent local/job.toml &
await grep checkpoint_completed local/.relume/job/journal.jsonl
relume up --state-dir up --socket socket --allow-root-jobs --interval 500ms &
await relume status --url 127.0.0.1:9470
relume submit submitted/job.toml --url 127.0.0.1:9470 --token-file up/operator.token
await sh -c 'relume events --json --url 127.0.0.1:9470 | grep checkpoint_stored'
# In this pid namespace, that reaches only what this script has started.
kill -STOP -1
tar --format=pax -czf "$out/unfinished.tar.gz" local submitted up
