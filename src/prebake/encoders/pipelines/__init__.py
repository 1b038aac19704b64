"""The encoders of diffusion pipelines.

`from_pipeline` finds a pipeline's `components` and its entry in `families`, and from them makes the encoders in
`latents` and `prompts`, and for Wan's image-to-video those in `wan`.
"""
