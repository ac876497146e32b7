# shellcheck shell=bash
# What the scripts that measure a release build share. Sourcing it builds the binaries, starts the script again as root
# beside a new Kafka in a network of its own, and enters a scratch folder. When the script ends, `$undo` is run, and
# what `start` has started ends.
repo=$(realpath "$(dirname "$0")/..")
if [ -z "${RELUME_TEST_KAFKA:-}" ]; then
    if [ -z "${RELUME_BINARIES:-}" ]; then
        cargo build --profile packaging --locked --workspace --manifest-path "$repo/Cargo.toml"
        export RELUME_BINARIES=${CARGO_TARGET_DIR:-$repo/target}/packaging
    fi
    exec "$repo/tests/services/with-kafka.sh" "$(realpath "$0")" "$@"
fi
# shellcheck source=lab/watching.sh
. "$repo/lab/watching.sh"
PATH=$RELUME_BINARIES:$PATH
work=$(mktemp -d) started=() sites=0 undo=:
trap 'set +e; trap - ERR; eval "$undo" 2> /dev/null; stop; cd /; rm -rf "$work"' EXIT
cd "$work" || exit
export XDG_STATE_HOME=$work SLURM_CONF=/dev/null

# start NAME CMD...: its output goes to NAME.log, and its pid is in $!.
start() {
    "${@:2}" > "$1.log" 2>&1 < /dev/null &
    started+=($!)
}

stop() {
    ((${#started[@]} == 0)) || { kill "${started[@]}" || true; wait "${started[@]}" || true; } 2> /dev/null
    started=()
}

# Makes site/relume.toml anew, with topics of its own and its collector at $api.
new_site() {
    sites=$((sites + 1)) api=127.0.0.1:9470
    rm -rf site
    relume init site --kafka "$RELUME_TEST_KAFKA" --store site/store --listen "$api" --mode auto --topic-prefix "site$sites" --allow-root-jobs > /dev/null
}

metric() { curl -s --noproxy '*' "http://$1/metrics" | awk -v name="$2" 'index($1, name) == 1 { sum += $2 } END { printf "%.0f", sum }'; }
reaches() { (($(metric "$1" "$2") >= $3)); }

# crowd ALL ACTIVE: processes in a pid namespace of their own, of which the active ones wake twice a second.
crowd() {
    rm -f crowd.fifo && mkfifo crowd.fifo
    # shellcheck disable=SC2016 # The inner shell expands these.
    start crowd unshare --pid --fork --kill-child bash -c '
        trap exit TERM
        exec 3<> crowd.fifo
        for ((n = $2; n < $1; n++)); do sleep infinity & disown; done
        for ((n = 0; n < $2; n++)); do while :; do read -rt 0.5 -u 3; done & disown; done
        echo ready; while :; do read -rt 3600 -u 3; done' - "$1" "$2"
    await grep -q ready crowd.log
    # `unshare` ignores TERM, and its child ends the namespace.
    started+=("$(tr -d ' ' < "/proc/$!/task/$!/children")")
}
