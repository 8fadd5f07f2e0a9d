"""A recipe's flags, and where each value comes from. Start at `resolve.py`."""
