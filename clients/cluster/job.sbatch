#!/bin/bash
# A monitor on the job's first node, and a chain on each task. From this folder: sbatch job.sbatch
#SBATCH --job-name=line
#SBATCH --ntasks=4
#SBATCH --time=7-00:00:00
set -euo pipefail

# Each job has its own monitor, in a folder that every node can see.
export STREAMDIAG_HOME="$PWD/streamdiag-$SLURM_JOB_ID"
export STREAMDIAG_MONITOR="$STREAMDIAG_HOME/monitor.json"
rm -f "$STREAMDIAG_MONITOR" # a requeued job finds its old one

# The port * is any free one; the connection file records it.
streamdiag serve --bind "tcp://${MONITOR_INTERFACE:-0.0.0.0}:*" &
monitor=$!
trap 'kill "$monitor" && wait "$monitor"' EXIT
until [[ -e "$STREAMDIAG_MONITOR" ]]; do
    kill -0 "$monitor" # ends the job if the monitor could not start
    sleep 0.2
done

# Less than --time, so that the run gets a verdict before Slurm ends the job.
srun python -m mpi4py mpi_chains.py --max-time 167h
