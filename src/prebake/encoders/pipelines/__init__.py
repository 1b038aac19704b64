"""The encoders of diffusion pipelines."""
