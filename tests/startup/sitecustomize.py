"""Loaded by each process that the tests start. Importing torch and transformers is faster with fewer collections."""

import gc

gc.set_threshold(200_000)
