"""The Trainer subclass and what it is made of. A plain loop uses the same parts."""
