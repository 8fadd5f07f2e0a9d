"""Configs for `accelerate launch --config_file`, and a SLURM script."""
