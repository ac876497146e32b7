#!/usr/bin/env bash
# Fuzzes each parser in lab/src/parsers. It needs nightly Rust and `cargo install cargo-fuzz`.
# None has unsafe code, so overflow checks take the place of a sanitiser.
#
#   fuzz/run.sh [SECONDS [PARSER...]]
set -euo pipefail
cd "$(dirname "$0")"
cp ../Cargo.lock .
seconds=${1:-60} parsers=("${@:2}")
((${#parsers[@]})) || mapfile -t parsers < <(sed -n 's/^    name: "\(.*\)",$/\1/p' ../lab/src/parsers/*.rs)
status=0
for parser in "${parsers[@]}"; do
    echo "== $parser"
    mkdir -p "corpus/$parser"
    PARSER=$parser cargo +nightly fuzz run --fuzz-dir . --dev --sanitizer none parsers "corpus/$parser" -- \
        -max_total_time="$seconds" -timeout=10 -verbosity=0 -print_funcs=0 -print_final_stats=1 || status=1
done
exit "$status"
