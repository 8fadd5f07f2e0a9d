"""Compiled kernels: arrays and a key in, arrays out."""
