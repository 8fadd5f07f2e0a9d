"""One file per objective, over one shared base."""
