#!/usr/bin/env bash
# Runs a command beside a new one-node Apache Kafka on loopback. Its address is in RELUME_TEST_KAFKA, and its pid in
# RELUME_TEST_KAFKA_PID.
#
#   tests/services/with-kafka.sh CMD...
set -euo pipefail
jars=$("$(dirname "$0")/install.sh")
data=$(mktemp -d)
broker=
trap '[ -z "$broker" ] || { kill -KILL "$broker"; wait "$broker"; } 2> /dev/null || true; rm -rf "$data"' EXIT

is_listening() { (exec 3<> "/dev/tcp/127.0.0.1/$1") 2> /dev/null; }
# Below the range that the kernel hands out.
port=$((20000 + RANDOM % 10000))
while is_listening "$port" || is_listening $((port + 1)); do port=$((port + 2)); done

cat > "$data/server.properties" <<PROPERTIES
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:$((port + 1))
listeners=PLAINTEXT://127.0.0.1:$port,CONTROLLER://127.0.0.1:$((port + 1))
controller.listener.names=CONTROLLER
log.dirs=$data/log
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
group.initial.rebalance.delay.ms=0
PROPERTIES

# The optimising compiler would take a core from the jobs under test for the first minute.
java=(java -Xmx512m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -cp "$jars/*")
"${java[@]}" kafka.tools.StorageTool format -t relume-test-cluster-0A -c "$data/server.properties" > "$data/out" 2>&1 ||
    { cat "$data/out" >&2; exit 1; }
"${java[@]}" kafka.Kafka "$data/server.properties" > "$data/out" 2>&1 &
broker=$!
deadline=$((SECONDS + 120))
until grep -q 'Kafka Server started' "$data/out"; do
    if ! kill -0 "$broker" 2> /dev/null || ((SECONDS > deadline)); then
        tail -n 40 "$data/out" >&2
        echo "Kafka did not start" >&2
        exit 1
    fi
    sleep 0.2
done
RELUME_TEST_KAFKA=127.0.0.1:$port RELUME_TEST_KAFKA_PID=$broker "$@"
