"""The loss of a batch, for training and for evaluation."""
