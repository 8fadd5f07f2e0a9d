"""What a run measures at each evaluation."""
