"""Build, initialise, adapt and shard a model, and find out what kind it is."""
