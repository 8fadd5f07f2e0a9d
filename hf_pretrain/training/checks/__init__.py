"""Checks that refuse a run before its first step, or stop one that has diverged."""
