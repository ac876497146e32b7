#!/bin/sh
# Shows what a GPU's fault leads to, on any machine with a C compiler. A fake NVML stands in for the card.
set -e
source=$(dirname "$(realpath "$0")")/fake-nvml.c
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
cc -shared -fPIC -o libnvidia-ml.so.1 "$source"
mkdir -p cards/0

# The job becomes the card's user, and the card fails three seconds later.
cat > job.sh << 'END'
echo "$$ 1073741824 90" > cards/0/users
(sleep 3 && echo 79 >> cards/0/xids) &
exec relume load --steps 60 --step-time 100ms --cpu 0.02 --checkpoints ck
END
LD_LIBRARY_PATH=$folder FAKE_NVML=$folder/cards relume run --no-agent --checkpoint 'ck/state.*' --request-signal USR1 -- sh job.sh > /dev/null
