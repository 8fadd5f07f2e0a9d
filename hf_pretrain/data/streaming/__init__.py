"""Train on a corpus while it is read, one era at a time. `docs/streaming.md` describes the design."""
