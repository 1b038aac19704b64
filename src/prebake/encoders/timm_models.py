"""timm's models, which have neither the configs nor the outputs of transformers' ones."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

import torch

from prebake.encoders.models.weights import activation_dtype, borrowed, device_of
from prebake.errors import InputError, MissingExtraError, gist
from prebake.media.sizing import Size

_Result: TypeAlias = tuple[torch.Tensor, list[torch.Tensor], torch.Tensor]


class TimmModel(torch.nn.Module):
    """`arguments` are those that its config file gives its architecture."""

    def __init__(self, network: Any, arguments: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.network: Any = network
        self.config = {"architecture": network.pretrained_cfg.get("architecture"), "arguments": arguments or None}

    @property
    def preprocessor(self) -> dict[str, Any]:
        """In the words of transformers' preprocessors."""
        settings = self.network.pretrained_cfg
        return {f"image_{name}": list(settings[name]) for name in ("mean", "std") if name in settings}

    @property
    def size(self) -> Size:
        # A transformer that was made with img_size= may still have its checkpoint's size in pretrained_cfg.
        made_for = getattr(getattr(self.network, "patch_embed", None), "img_size", None)
        height, width = made_for or self.network.pretrained_cfg["input_size"][1:]
        return width, height

    @property
    def takes_any_size(self) -> bool:
        fixed = self.network.pretrained_cfg.get("fixed_input_size")
        return not fixed or getattr(self.network, "dynamic_img_size", False)

    @property
    def classifier(self) -> tuple[str, ...]:
        """How the names of its classifiers' weights begin."""
        names = self.network.pretrained_cfg.get("classifier") or ()
        return tuple(f"network.{name}." for name in ([names] if isinstance(names, str) else names))

    def forward(self, pixels: torch.Tensor, hidden: bool) -> _Result:
        """The output's tokens, those of each intermediate if `hidden`, and the vector that the classifier takes."""
        if hidden:
            output, maps = self.network.forward_intermediates(pixels)
        else:
            output, maps = self.network.forward_features(pixels), []
        states = [planes.flatten(2).mT for planes in maps]
        return self._tokens(output, states), states, self.network.forward_head(output, pre_logits=True)

    def on_blank_picture(self) -> _Result:
        """Only a run tells the shapes of every architecture."""
        width, height = self.size
        device, dtype = device_of(self), activation_dtype(self)
        pixels = torch.zeros(1, 3, height, width, device=device, dtype=dtype)
        with borrowed(self, device, dtype), torch.no_grad():
            return self.forward(pixels, hasattr(self.network, "forward_intermediates"))

    def _tokens(self, output: Any, states: list[torch.Tensor]) -> torch.Tensor:
        if isinstance(output, torch.Tensor) and output.ndim == 4:
            channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
            return output.flatten(1, 2) if channels_last else output.flatten(2).mT
        if isinstance(output, torch.Tensor) and output.ndim == 3:
            tokens = output[:, getattr(self.network, "num_prefix_tokens", 0) :]
            # A few architectures keep a class token that they do not declare, or give nothing else.
            if not states or tokens.shape[1] == states[-1].shape[1]:
                return tokens
        raise InputError(
            f"The output of timm's {self.config['architecture']} is not a grid of tokens. Use encoders.Module."
        )


def is_timm_config(config: Mapping[str, Any]) -> bool:
    return "architecture" in config and config.get("model_type", "timm_wrapper") == "timm_wrapper"


def is_timm_model(model: Any) -> bool:
    return hasattr(model, "pretrained_cfg") and hasattr(model, "forward_features")


def import_timm(model: str) -> Any:
    try:
        return import_module("timm")
    except (ImportError, RuntimeError) as error:  # the second is from a torchvision that was built for another torch
        raise MissingExtraError(
            f"{model} is a timm model, and timm did not import ({gist(error)}). It needs the torchvision that goes "
            "with your torch. Run: pip install timm torchvision"
        ) from error


def load_timm(folder: Path, config: Mapping[str, Any]) -> TimmModel:
    if not (folder / "model.safetensors").is_file():  # it would be up to timm how freely another file is unpickled
        raise InputError(f"{folder} has no model.safetensors. Save it so, or load the model and pass the object.")
    # The classifier is kept, since without it timm lets any weight be missing.
    network = import_timm(str(folder)).create_model(f"local-dir:{folder}", pretrained=True)
    return TimmModel(network, config.get("model_args"))
