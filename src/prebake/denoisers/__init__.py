"""Calling a family's denoiser on a cached batch, as its own pipeline would."""

from prebake.denoisers.calling import check, predict

__all__ = ["check", "predict"]
