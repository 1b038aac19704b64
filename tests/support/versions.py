"""What differs between the releases of the model libraries that pyproject.toml admits."""

import pytest
import transformers

from prebake.encoders.models.requirements import FIRST_DIFFUSERS


def skip_without(class_name):
    """By the release that prebake tells users of, so a test fails if that one is too old."""
    pytest.importorskip("diffusers", minversion=FIRST_DIFFUSERS[class_name])


def image_processor(model):
    """The class that needs no torchvision. It had the plain name at first."""
    name = f"{model}ImageProcessor"
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
