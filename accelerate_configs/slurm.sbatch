#!/bin/bash
# Trains until the time limit draws near, saves, and queues itself again until the run is finished.
#
#   sbatch slurm.sbatch -m hf_pretrain.recipes.bart --train_file corpus/ --output_dir out
#
# srun starts the ranks itself. A launcher in between would die of SIGUSR1, and take the ranks with it.
# Submit it from a folder that all nodes share. --mem=0 asks for all of a node's memory.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) WORLD_SIZE=$SLURM_NTASKS
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # srun does not inherit it in SLURM 22.05 to 23.02.
export STOPPED=$PWD/.stopped-$SLURM_JOB_ID
rm -f "$STOPPED"

# When one rank fails, --kill-on-bad-exit ends the others, and their status hides its own. So a rank that was asked
# to stop leaves a file: it exits with 75, or with 138 if SIGUSR1 came while Python was still importing.
srun --kill-on-bad-exit=1 bash -c '
    trap : USR1 TERM
    RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID python "$@"
    status=$?
    case $status in 75 | 138) touch "$STOPPED" ;; esac
    exit $status' rank "$@"
status=$?

if [ "$status" -ne 0 ] && rm "$STOPPED" 2>/dev/null; then
    scontrol requeue "$SLURM_JOB_ID"
    exit 75
fi
exit "$status"
