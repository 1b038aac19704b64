"""The encoders of diffusion pipelines.

`from_pipeline` has `assembly` find a pipeline's `components` and its family, whose `rules` are in `families` or come
from `outside`. From them it makes the encoders in `latents` and `prompts`, and for image-to-video those in
`conditions`. `prompting` runs the pipeline's own text code, through `calls` where that needs help.
"""
