#!/usr/bin/env bash
# The tier of tests with real systemd, which CI skips. Two virtual machines, under software emulation, install the Debian
# package. They have cgroup v2, and the store and the job's folder on NFS. A job goes through an OOM kill, a restart of its
# agent, a reboot and a power cut. RELUME_BINARIES may name a folder with the binaries.
# shellcheck disable=SC2016 # The machines expand what they are sent.
set -Eeuo pipefail
here=$(dirname "$(realpath "$0")")
if [ -z "${RELUME_TEST_KAFKA:-}" ]; then
    if [ -z "${RELUME_BINARIES:-}" ]; then
        cargo build --profile packaging --locked --workspace --manifest-path "$here/../../Cargo.toml"
        export RELUME_BINARIES=${CARGO_TARGET_DIR:-$here/../../target}/packaging
    fi
    RELUME_TEST_ROOT=$("$here/vm-root.sh") exec "$here/with-kafka.sh" "$here/vm.sh"
fi
work=$(mktemp -d)
declare -A machines addresses=([head]=10.77.1.1 [node]=10.77.1.2)
trap '{ kill -KILL "${machines[@]}"; wait; } 2> /dev/null || true; cd /; rm -rf "$work"' EXIT
trap '((BASH_SUBSHELL)) || { echo "this failed: $BASH_COMMAND"; relume events | grep -v ": \(copied \)\?checkpoint"; } >&2' ERR
cd "$work"

# on MACHINE SCRIPT: runs it as root there. Only this network namespace reaches the port.
on() {
    local answer
    answer=$(exec 3<> "/dev/tcp/${addresses[$1]}/2000" && printf '(set -e; %s) < /dev/null; echo "status $?"; exit\n' "$2" >&3 && timeout 600 cat <&3) || return
    sed '$d' <<< "$answer"
    [ "${answer##*$'\n'}" = "status 0" ]
}

make_disk() {
    cp -a "$RELUME_TEST_ROOT" root
    (cd root/root && "$here/../../deploy/debian/build.sh" > /dev/null)
    rm -f root/etc/hostname root/etc/machine-id && touch root/etc/machine-id
    local units=root/etc/systemd/system
    printf '[Socket]\nListenStream=2000\nAccept=yes\n' > "$units/shell.socket"
    printf '[Service]\nExecStart=-/bin/sh\nStandardInput=socket\nEnvironment=HOME=/root\n' > "$units/shell@.service"
    mkdir -p "$units/sockets.target.wants" && ln -s ../shell.socket "$units/sockets.target.wants"
    for name in head node; do
        printf '[Match]\nHost=%s\nType=ether\n[Network]\nAddress=%s/16\nLinkLocalAddressing=no\n' "$name" "${addresses[$name]}" > "root/etc/systemd/network/$name.network"
    done
    chroot root systemctl -q enable systemd-networkd
    chroot root useradd --uid 1234 researcher
    echo '/dev/vda / ext4 defaults 0 0' > root/etc/fstab
    mkfs.ext4 -q -d root disk 3G > /dev/null
    rm -rf root
}

boot() {
    qemu-img create -q -f qcow2 -F raw -b disk "$1.disk"
    ip tuntap add "$1" mode tap && ip link set "$1" master hosts up
    qemu-system-x86_64 -accel tcg -cpu max -m 1024 -nodefaults -display none -serial "file:$1.console" \
        -kernel "$RELUME_TEST_ROOT/vmlinuz" -initrd "$RELUME_TEST_ROOT/initrd.img" -append "root=/dev/vda rw console=ttyS0 quiet mitigations=off systemd.hostname=$1" \
        -drive "file=$1.disk,if=virtio,cache=unsafe" -nic "tap,ifname=$1,script=no,downscript=no,model=virtio,mac=02:77:00:00:01:0${#machines[@]}" &
    machines[$1]=$!
}

relume() { on head "relume $* --config /etc/relume/relume.toml"; }
# has COUNT EVENT [TEXT [TEXT]]
has() { (($(relume events --json | grep "\"event\":\"$2\"" | grep -F -- "${3:-}" | grep -cF -- "${4:-}") >= $1)); }
eventually() {
    local deadline=$((SECONDS + 600))
    until "$@" > /dev/null 2>&1; do
        ((SECONDS < deadline)) || return
        sleep 3
    done
}
passed() { echo "ok after $SECONDS s: $*"; }

machines=()
make_disk
boot head
boot node
for name in head node; do
    eventually on "$name" true
    on "$name" 'dpkg -i /root/relume_*.deb > /dev/null 2>&1; test "$(stat -fc %T /sys/fs/cgroup)" = cgroup2fs; mkdir /shared'
done

# Root is squashed, as NFS does by default.
on head "
    install -d -o researcher /shared/job
    echo '/shared 10.77.1.0/24(rw,no_subtree_check)' > /etc/exports
    systemctl restart nfs-server
    relume init /etc/relume --kafka $RELUME_TEST_KAFKA --store /shared/store --mode auto > /dev/null
    chown relume /etc/relume/cluster.key /etc/relume/operator.token
    systemctl -q enable --now relume-collector"
launcher='"systemd-run", "--scope", "--collect", "--quiet", "--property=OOMPolicy=continue", "--property=Before=relume-agent-slots.service", "--property=MemoryMax=120M"'
on node "
    echo '${addresses[head]}:/shared /shared nfs defaults 0 0' >> /etc/fstab
    systemctl daemon-reload && mount /shared
    umask 077; echo '$(on head 'cat /etc/relume/cluster.key')' > /etc/relume/cluster.key
    echo $(on head 'base64 -w 0 /etc/relume/relume.toml; echo') | base64 -d > /etc/relume/relume.toml
    systemctl -q enable --now relume-agent-slots
    systemctl set-property --runtime relume-agent-slots MemoryMax=120M"

# It counts, and saves each count. While the file `grow` is there, it first takes all the memory that its cgroup may have.
on head "cd /shared/job
    cat > job.sh << 'END'
ulimit -n > descriptors
n=\$(cat \${RELUME_CHECKPOINT:-/dev/null})
until [ -e go ]; do
    if [ -e grow ]; then rm grow; exec tail /dev/zero; fi
    n=\$((n + 1)); echo \$n > s.tmp; mv s.tmp s.\$n; rm -f s.\$((n - 5)); echo \$n; sleep 2; ls > /dev/null
done
END
    printf 'command = [\"sh\", \"job.sh\"]\ncheckpoint.path = \"s.*\"\nprogress.pattern = \"^([0-9]+)\"\n' > job.toml"
eventually has 1 node_joined
relume submit /shared/job/job.toml --user researcher > /dev/null
eventually has 1 checkpoint_stored
[ "$(on head 'cat /shared/job/descriptors')" = 131072 ]
on node '! journalctl -u relume-agent-slots | grep KillMode'
passed "a job runs as its user, with 131,072 descriptors, and its checkpoints reach NFS"

attempt=1
# Waits for the next attempt, which must have been given a checkpoint and not have begun again.
resumes() {
    attempt=$((attempt + 1))
    eventually has 1 resume_checked "\"attempt\":$attempt,"
    has 1 attempt_started "\"attempt\":$attempt," '"checkpoint":"/shared/'
    if has 1 resume_checked '"verdict":"ignored"'; then false; fi
}
oom_kill_and_reboot() {
    on node 'systemctl restart relume-agent-slots'
    on head 'install -o researcher /dev/null /shared/job/grow'
    resumes
    has "$2" action_started '"reason":"crash"' 'OOM kill'
    passed "$1, the runner outlasts its agent and an OOM kill, and restarts the job"
    [ -z "${3:-}" ] || on node "sed -i '1i $3' /etc/relume/relume.toml"
    on node 'systemctl --no-block reboot' || true
    resumes
    has "$2" placement_ended '"reason":"handed_over"'
    passed "$1, a reboot hands the job back before the network goes"
}
oom_kill_and_reboot "in the agent's unit" 1 "launcher = [$launcher]"
on node 'grep -q "\.scope$" /proc/$(sed -E "s/.*\"pid\":([0-9]+).*/\1/" /var/lib/relume/agent/nodes/node/jobs/*)/cgroup'
oom_kill_and_reboot "in a scope of its own" 2

on head 'systemctl -q enable --now relume-agent-slots'
watches() { (($(relume status --json | grep -oE '"peers_answering": ?1' | wc -l) == 2)); }
eventually watches
kill -KILL "${machines[node]}"
resumes
has 1 action_started '"reason":"node_lost"'
on head 'touch /shared/job/go'
eventually has 1 job_finished '"outcome":"succeeded"'
if has 1 action_started '"reason":"runner_lost"'; then false; fi
passed "after a power cut, a collector without capabilities finds the heartbeat stopped, and the job ends on the other machine"
