"""A small normalising flow on dequantised pixels. docs/training.md describes it."""
