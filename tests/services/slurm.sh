#!/usr/bin/env bash
# Runs one part of Debian's Slurm until it is killed, below with-kafka.sh. Each part has its own pids and host name, so a
# node sees no other node's tasks, and its jobs end with it. Clients need SLURM_CONF=FOLDER/slurm.conf.
# Jobs of the partition `urgent` preempt those of `normal`, which Slurm requeues, and those of `scavenge`, which it
# cancels after a grace time.
#
#   tests/services/slurm.sh FOLDER head FIRST_PORT      the controller, which writes the settings
#   tests/services/slurm.sh FOLDER n1|n2 [CMD...]       a node, and a command to run on it
set -euo pipefail
(($$ == 1)) || exec unshare --pid --fork --uts --kill-child --mount-proc "$0" "$@"
hostname "$2"
mkdir -p "$1/$2"
folder=$(realpath "$1")
export SLURM_CONF=$folder/slurm.conf

if [ "$2" != head ]; then
    until [ -S "$folder/munge.socket" ]; do sleep 0.05; done
    slurmd -D -N "$2" 2> /dev/null &
    "${@:3}" &
    wait
    exit
fi

cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmctldPort=$3
SlurmUser=root
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/head
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/head.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/head.log
SlurmdLogFile=$folder/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=20
NodeName=n1 NodeAddr=127.0.0.1 Port=$(($3 + 1)) CPUs=2
NodeName=n2 NodeAddr=127.0.0.1 Port=$(($3 + 2)) CPUs=2
PartitionName=normal Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=scavenge Nodes=n1,n2 PriorityTier=1 PreemptMode=CANCEL GraceTime=60
PartitionName=urgent Nodes=n1,n2 PriorityTier=2 PreemptMode=OFF
END
mungekey --create --keyfile "$folder/munge.key"
# It takes a socket in a folder that is closed to other users for a mistake, unless it is forced.
munged --foreground --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
    --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" 2> "$folder/munge.log" &
until [ -S "$folder/munge.socket" ]; do sleep 0.05; done
slurmctld -D -c 2> /dev/null &
wait
