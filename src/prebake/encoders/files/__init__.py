"""Models in single files: whole checkpoints, and ComfyUI's separate VAEs and text encoders."""
