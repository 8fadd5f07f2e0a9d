"""Choose the evaluation text, and keep it and its duplicates out of training."""
