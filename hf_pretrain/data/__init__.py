"""Corpora on disk, windows over them, and the stream of training samples."""
