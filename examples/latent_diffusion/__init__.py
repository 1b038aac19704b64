"""A diffusers denoiser trained by flow matching from a prebake cache. docs/training.md describes it."""
