"""A run that is kept at a URL, as `--remote_dir` asks."""
