#!/usr/bin/env bash
# Installs what the second tier of tests needs: Debian's LAMMPS, Open MPI, promtool, Java and Maven, and through
# Maven the jars of Apache Kafka. What is there already is left alone. Prints the folder of the jars.
set -euo pipefail
here=$(dirname "$(realpath "$0")")

missing=()
for pair in lmp:lammps mpirun:openmpi-bin promtool:prometheus java:default-jre-headless mvn:maven; do
    command -v "${pair%:*}" > /dev/null || missing+=("${pair#*:}")
done
if ((${#missing[@]})); then
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
fi

jars=${XDG_CACHE_HOME:-$HOME/.cache}/relume/kafka-$(cksum < "$here/kafka-pom.xml" | cut -d' ' -f1)
if [ ! -d "$jars" ]; then
    rm -rf "$jars.draft"
    mvn -q -B -Dstyle.color=never -f "$here/kafka-pom.xml" dependency:copy-dependencies -DoutputDirectory="$jars.draft" >&2
    mv "$jars.draft" "$jars"
fi
echo "$jars"
