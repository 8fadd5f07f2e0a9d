"""Windows over a corpus, and the order in which a run trains on them."""
