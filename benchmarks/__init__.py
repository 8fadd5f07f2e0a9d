"""Speed and memory, as ratios to a fair baseline in the same run. `docs/benchmarks.md` has the figures."""
