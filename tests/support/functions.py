"""Cheap encoders, for tests that are not about models."""

import torch

from prebake.encoders import Function


def colour(name="colour", **options):
    return Function(name, lambda image: image.float().mean((2, 3)), **options)


def letters(name="text"):
    """A ragged text column: one (code, 1) pair for each letter, after a start mark."""

    def encode(captions):
        return [torch.tensor([[ord(letter), 1.0] for letter in f"^{caption}"]) for caption in captions]

    return Function(name, encode, inputs=("caption",))


def spelled(text, mask):
    return "".join(chr(int(code)) for code in text[mask][1:, 0])
