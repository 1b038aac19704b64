"""Loading a pipeline's parts one at a time, and putting a LoRA on its denoiser."""

import re
from pathlib import Path
from typing import Any

import diffusers
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

import prebake

LORA_FILE = "pytorch_lora_weights.safetensors"
# Not the text stream's queries and outputs, which in a last block lead nowhere, and so would stall DDP.
_ATTENTION = re.compile(r"\.(to_q|to_k|to_v|add_k_proj|add_v_proj|to_qkv_mlp_proj|to_out|to_out\.0)$")
_FP8_SCALES = (".scale_weight", ".weight_scale")


class Model:
    """A diffusers repository or folder. With `config`, that has the settings and `source` is the denoiser's file."""

    def __init__(self, source: str, config: str | None, expert: str | None) -> None:
        if source.endswith(".safetensors") and not Path(source).exists():
            raise prebake.InputError(f"{source} does not exist. Check the path.")
        if Path(source).is_file() != (config is not None):
            raise prebake.InputError("Give --model a repository or folder, or else a file and its --model-config too.")
        self.home, self.file = config or source, source if config else None
        self.file_keys = _keys_in(self.file) if self.file else []
        self.index = diffusers.DiffusionPipeline.load_config(self.home)
        self.pipeline: str = self.index["_class_name"]
        self.prefix = "unet" if "unet" in self.index else "transformer"
        boundary = self.index.get("boundary_ratio")
        if (boundary is None) != (expert is None):
            raise prebake.InputError("A model with two denoisers needs --expert high or low, and no other takes it.")
        self.part = "transformer_2" if expert == "low" else self.prefix
        self.span = {None: (0, 1), "low": (0, boundary), "high": (boundary, 1)}[expert]

    def check_references(self, cache: prebake.Cache) -> None:
        """An edit model's denoiser has the class and the shapes of its base's, so only the pipeline tells."""
        edits = any(word in self.pipeline for word in ("Edit", "Kontext", "Flux2"))
        if "reference_0_latents" in cache.columns and not edits:
            raise prebake.InputError(
                f"The cache has references, which the {self.pipeline} in {self.home} does not take."
            )

    def scheduler(self) -> Any:
        # A checkpoint that predicts v says so by an empty tensor, since its config is its base model's.
        options: dict[str, Any] = {"prediction_type": "v_prediction"} if "v_pred" in self.file_keys else {}
        if "ztsnr" in self.file_keys:
            options |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
        return self._class_of("scheduler").from_pretrained(self.home, subfolder="scheduler", **options)

    def vae(self) -> Any:
        return self._class_of("vae").from_pretrained(self.home, subfolder="vae")

    def denoiser(self, dtype: torch.dtype) -> Any:
        kind = self._class_of(self.part)
        if self.file is None:
            return kind.from_pretrained(self.home, subfolder=self.part, torch_dtype=dtype)
        weights, options = load_file(self.file), {}
        if self.pipeline.startswith("QwenImage"):  # for which diffusers converts nothing
            weights = {name.removeprefix("model.diffusion_model."): weight for name, weight in weights.items()}
            if weights.pop("__index_timestep_zero__", None) is not None:  # ComfyUI's mark of Edit 2511
                options["zero_cond_t"] = True
        try:
            denoiser = kind.from_single_file(
                weights, config=self.home, subfolder=self.part, torch_dtype=dtype, **options
            )
            return denoiser.cpu()  # fails for a weight that the file lacks, which has no values to move
        except (KeyError, IndexError, ValueError, NotImplementedError) as error:
            raise prebake.InputError(f"{self.file} is not the denoiser of {self.home} ({error!r:.200}).") from error

    def _class_of(self, part: str) -> Any:
        library, name = self.index.get(part) or (None, "none")
        if library != "diffusers" or not hasattr(diffusers, name):
            raise prebake.InputError(f"{self.home} has no {part} that this diffusers knows. It names {name}.")
        return getattr(diffusers, name)


def _keys_in(file: str) -> list[str]:
    try:
        with safe_open(file, "pt") as opened:
            keys = list(opened.keys())
    except SafetensorError as error:
        raise prebake.InputError(f"{file} is not a whole safetensors file ({error}).") from error
    # diffusers would drop the scales, and train on weights that mean nothing.
    if any(key.endswith(_FP8_SCALES) and not key.startswith("text_encoders.") for key in keys):
        raise prebake.InputError(f"{file} is quantised with scales. Give the model's bf16 or plain fp8 file.")
    return keys


def signature(denoiser: Any) -> torch.Tensor:
    """The first value of every weight, which tells one fine-tune from another wherever their files lie."""
    return torch.stack([weight.detach().flatten()[0].float() for weight in denoiser.parameters()])


def is_same_model(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By their signatures, within the rounding of bf16, so that a run may change its precision."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=2**-7, atol=1e-7)


def add_lora(denoiser: Any, rank: int) -> dict[str, torch.nn.Parameter]:
    """Alpha is the rank, which is what a file with no alpha means."""
    layers = [name for name, layer in denoiser.named_modules() if isinstance(layer, torch.nn.Linear)]
    targets = [name for name in layers if _ATTENTION.search(name)]
    denoiser.requires_grad_(False)
    denoiser.add_adapter(LoraConfig(r=rank, lora_alpha=rank, init_lora_weights="gaussian", target_modules=targets))
    weights = {name: weight for name, weight in denoiser.named_parameters() if weight.requires_grad}
    for weight in weights.values():
        weight.data = weight.data.float()  # 16 bits would round small updates away
    return weights


def save_lora(denoiser: Any, prefix: str, folder: Path) -> None:
    weights = {f"{prefix}.{name}": weight for name, weight in get_peft_model_state_dict(denoiser).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / f"{LORA_FILE}.new", {"format": "pt"})
    (folder / f"{LORA_FILE}.new").replace(folder / LORA_FILE)
