"""Ways to change what a model computes and leave its parameters alone. Each returns the model."""

import torch


def patched_forward(model, strength=0.2):
    """As sd-scripts applies a LoRA, whose weights live outside the model."""
    random = torch.Generator().manual_seed(0)
    for layer in [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]:
        delta = torch.randn(layer.in_features, layer.out_features, generator=random) * strength
        layer.forward = lambda x, own=layer.forward, delta=delta: own(x) + x @ delta.to(x)
    return model


def circular(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"
    return model


def hooked(model):
    layer = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear))
    layer.register_forward_hook(lambda module, inputs, output: output.relu() * 8)
    return model
