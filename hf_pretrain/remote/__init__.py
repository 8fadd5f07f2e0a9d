"""Files at an fsspec URL."""
