#!/bin/bash
# Trains until the time limit draws near, saves, and queues itself again until the run is finished.
#
#   sbatch slurm.sbatch -m hf_pretrain.recipes.bart --train_file corpus/ --output_dir out
#
# srun starts the ranks itself. A launcher in between would die of SIGUSR1, and take the ranks with it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) WORLD_SIZE=$SLURM_NTASKS

srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python "$@"' rank "$@"
status=$?

if [ "$status" -eq 75 ]; then  # Stopped with a checkpoint, and not finished.
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
