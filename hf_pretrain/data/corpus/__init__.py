"""A corpus of tokens on disk, and ways to read it."""
