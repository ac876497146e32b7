#!/bin/sh
# On a Slurm cluster with an agent on each node: starts a plain job and a protected one, and drains the second one's node.
# In this folder, as an operator: sh tour.sh /etc/relume/relume.toml
set -e
config=$1
load='relume load --steps 300 --step-time 100ms --cpu 0.02'
sbatch --nodes=2 --wrap 'srun sleep 40'
sbatch --job-name=tour --open-mode=append --wrap "exec relume run --name tour --requeue --checkpoint 'ck/state.*' --request-signal USR1 \
    --progress-pattern '^step (\d+)' -- $load --checkpoints ck --result result"

until node=$(relume status --config "$config" | awk '$1 == "tour" && $4 == "running" { print $3 }') && [ -n "$node" ]; do
    if [ -z "$(squeue -h -n tour)" ]; then
        echo "The job has ended, and the site never saw it run. Its slurm-*.out says whether it found an agent." >&2
        exit 1
    fi
    sleep 1
done
relume status --config "$config"
relume drain "$node" --wait --config "$config"
sinfo -R
echo "The job goes on elsewhere. To open the node again: relume undrain $node --config $config"
