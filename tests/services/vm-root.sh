#!/usr/bin/env bash
# Makes a Debian root with systemd, a kernel and NFS, for tests/services/vm.sh, and prints its folder. It is kept for the next time.
set -euo pipefail
cache=${XDG_CACHE_HOME:-$HOME/.cache}/relume
root=$cache/vm-root
as_root=()
((EUID == 0)) || as_root=(sudo -E)
PATH=$PATH:/usr/sbin

if ! command -v qemu-system-x86_64 > /dev/null || ! command -v debootstrap > /dev/null; then
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends qemu-system-x86 qemu-utils debootstrap e2fsprogs
fi >&2

if [ ! -d "$root" ]; then
    # shellcheck disable=SC2016 # apt expands these.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' | sed -n 1p)
    "${as_root[@]}" rm -rf "$root.draft"
    # The mounts that debootstrap makes end with it.
    "${as_root[@]}" unshare --mount debootstrap --variant=minbase \
        --include=systemd,systemd-sysv,udev,dbus,kmod,linux-image-cloud-amd64,nfs-kernel-server,libssl3 bookworm "$root.draft" "$mirror"
    "${as_root[@]}" rm -f "$root.draft"/var/cache/apt/archives/*.deb
    "${as_root[@]}" mv "$root.draft" "$root"
fi >&2
echo "$root"
