"""What plugs into the stock Trainer or a plain loop: the data offset, metrics, stopping and previews."""
