#!/usr/bin/env bash
# Builds relume_VERSION_ARCHITECTURE.deb in the current folder: both binaries, the systemd units, the manual and the dashboards.
# It needs Rust and dpkg-dev. Installing the package starts nothing.
set -euo pipefail
umask 022
repo=$(realpath "$(dirname "$0")/../..") out=$PWD
binaries=${RELUME_BINARIES:-}
if [ -z "$binaries" ]; then
    cargo build --profile packaging --locked --manifest-path "$repo/Cargo.toml"
    binaries=${CARGO_TARGET_DIR:-$repo/target}/packaging
fi
binaries=$(realpath "$binaries") work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

install -Ds -t root/usr/bin "$binaries"/{relume,relume-agent}
install -d root/DEBIAN root/etc/relume root/lib/systemd/system root/usr/share/{doc/,}relume root/usr/share/bash-completion/completions
for unit in "$repo"/deploy/systemd/*.service; do
    sed 's#/usr/local/bin/#/usr/bin/#' "$unit" > "root/lib/systemd/system/${unit##*/}"
done
install -Dm 644 "$repo/deploy/systemd/relume.sysusers" root/usr/lib/sysusers.d/relume.conf
install -m 644 "$repo/LICENSE" root/usr/share/doc/relume/copyright
cp -r "$repo"/{README.md,docs} root/usr/share/doc/relume
cp -r "$repo/dashboards" root/usr/share/relume
root/usr/bin/relume completions bash > root/usr/share/bash-completion/completions/relume
install -t root/DEBIAN "$repo"/deploy/debian/{postinst,prerm,postrm}

# It works only in what looks like a source package.
mkdir debian && touch debian/control
libraries=$(dpkg-shlibdeps -O root/usr/bin/* 2> /dev/null | sed 's/^shlibs:Depends=//')
cat > root/DEBIAN/control << END
Package: relume
Version: $(root/usr/bin/relume --version | cut -d' ' -f2)
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEBFULLNAME:-The relume developers} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk root | cut -f1)
Depends: $libraries, systemd | systemd-standalone-sysusers
Suggests: criu (>= 3.19)
Section: admin
Priority: optional
Description: keeps long-running compute jobs alive
 Agents sample each process, a collector diagnoses what is wrong, and a controller
 checkpoints, restarts or migrates the job.
END
dpkg-deb --root-owner-group -Zgzip --build root "$out"
