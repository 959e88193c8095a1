#!/usr/bin/env bash
# Run a command beside a one-node SLURM cluster:  one_node_slurm.sh FOLDER COMMAND...
# The cluster has its own loopback-only network, mounts and process table, so it ends with the command.
# Needs root. FOLDER gets its state, its logs, and a line per finished job in jobs.txt.
set -euo pipefail
if [[ $$ != 1 ]]; then
    exec unshare --net --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
kept=$1
shift

ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, SLURM resolves no address
# munged refuses a socket that not everyone can reach, so it cannot be in FOLDER.
mount -t tmpfs -o mode=755 none /run
# The executor drops SLURM_CONF before it calls srun, so the settings must be in the usual place.
mount -t tmpfs none /etc/slurm
node=$(hostname --short)
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=onenode
SlurmctldHost=$node(127.0.0.1)
NodeName=$node NodeAddr=127.0.0.1 CPUs=8 RealMemory=32000
PartitionName=all Nodes=$node Default=YES
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=/run/munge.socket
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
StateSaveLocation=$kept/state
SlurmdSpoolDir=$kept/spool
SlurmctldLogFile=$kept/slurmctld.log
SlurmdLogFile=$kept/slurmd.log
JobCompType=jobcomp/filetxt
JobCompLoc=$kept/jobs.txt
CONF
mkdir -p "$kept/state" "$kept/spool"

mungekey --create --keyfile /run/munge.key
munged --key-file /run/munge.key --socket /run/munge.socket --pid-file /run/munged.pid \
    --seed-file /run/munged.seed --log-file /run/munged.log
slurmctld
slurmd
timeout 60 bash -c 'until sinfo --noheader --states idle --format %n | grep -q .; do sleep 0.5; done'
"$@"
