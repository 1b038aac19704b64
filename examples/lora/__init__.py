"""A LoRA trainer for any family that `prebake.denoisers` calls."""
