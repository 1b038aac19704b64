"""What `make gpu` checks and measures. `.ci/gpu` starts it, and docs/gpus.md describes it."""
