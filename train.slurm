#!/bin/bash
# Train on one Slurm node, and requeue at each time limit until the run is finished.
# Submit this from the nanotir folder, with the flags of train.py. See docs/cluster.md.
#
#     sbatch train.slurm --recipe demyagent-4b --out runs/4b
#
#SBATCH --job-name=nanotir
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive         # all of the node's cores, for the model's tool calls
#SBATCH --mem=0             # and all of its memory
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@1200  # signal this script 20 minutes before the time limit
#SBATCH --requeue
#SBATCH --open-mode=append  # a requeued job adds to the same log

export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=900  # seconds that the launcher waits for a save

# A requeued job keeps its id, so this --out is the same each time. Your own --out overrides it.
# The launcher runs in the background, because bash handles a signal only between two commands.
accelerate launch --config_file accelerate_8gpu.yaml --num_processes "$SLURM_GPUS_ON_NODE" \
    train.py --out "runs/slurm-$SLURM_JOB_ID" "$@" &
launcher=$!

trap 'stopped_after=$SECONDS; kill $launcher' USR1  # the run then saves and exits
# scancel signals the run too. The job should wait for the save, and must not be requeued.
trap 'stopped_after=' TERM

wait $launcher  # until the run ends, or a signal comes
wait $launcher  # after a signal, until the run has saved
status=$?

# A run that has failed by itself is not requeued, since it would only fail again.
if [ $status -eq 0 ] || [ -z "$stopped_after" ]; then
    exit $status
fi
if [ "$stopped_after" -lt 60 ]; then
    echo "error: the signal to stop came at once, so no job would get far. Raise --time." >&2
    exit 1
fi
scontrol requeue "$SLURM_JOB_ID"
