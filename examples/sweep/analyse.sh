#!/bin/sh
# Writes each run's mean kinetic energy.
set -e
for dump in final.*.dump; do
    awk 'NR > 9 { sum += ($5^2 + $6^2 + $7^2) / 2 } END { printf "%s %.17g\n", FILENAME, sum / (NR - 9) }' "$dump"
done > energies.txt
