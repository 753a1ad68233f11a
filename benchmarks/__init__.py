"""Speed and accuracy beside the peers. Run from a checkout: `python -m benchmarks.NAME`."""
