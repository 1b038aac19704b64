"""What a component's config asks of a file, worked out without importing the model's class."""

from collections.abc import Mapping
from typing import Any

from prebake.encoders.files.held import VAE, Held, Outline
from prebake.encoders.files.networks import LANGUAGE_MODELS

# By the start of the config's model_type.
_KINDS = {
    "clip_vision": "CLIP's image encoder",
    "clip": "CLIP",
    "t5": "T5",
    "mt5": "T5",
    "umt5": "UMT5",
    "llama": "Llama or Mistral",
    "mistral": "Llama or Mistral",
    "ministral": "Llama or Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma2": "Gemma2",
    "gemma3": "Gemma3",
}
_VAE_STYLES = {
    "AutoencoderKL": "plain",
    "AutoencoderDC": "plain",
    "AutoencoderKLFlux2": "Flux2",
    "AutoencoderKLWan": "video",
    "AutoencoderKLQwenImage": "video",
}


def outline_wanted(class_name: str, config: Mapping[str, Any]) -> Outline:
    if class_name.startswith("Autoencoder"):
        return Outline(VAE, config.get("latent_channels") or config.get("z_dim"), style=_VAE_STYLES.get(class_name))
    inner = config.get("vision_config" if "Vision" in class_name else "text_config") or config
    model_type = str(inner.get("model_type") or config.get("model_type"))
    kind = next((kind for start, kind in _KINDS.items() if model_type.startswith(start)), None)
    return Outline(
        kind,
        width=inner.get("hidden_size") or inner.get("d_model"),
        layers=inner.get("num_hidden_layers") or inner.get("num_layers"),
        vocabulary=inner.get("vocab_size"),
        # Qwen's models for text alone are others of the same shapes. Llava's and Mistral's are published both ways.
        sees="vision_config" in config if kind in ("Qwen2", "Qwen3") else None,
    )


def is_of_kind(found: Outline, wanted: Outline) -> bool:
    if wanted.kind is None:
        return found.kind in LANGUAGE_MODELS
    return found.kind == wanted.kind or (found.kind == "T5 or UMT5" and wanted.kind in ("T5", "UMT5"))


def fits(held: Held, wanted: Outline) -> bool:
    """As far as the outlines go. Every name and shape is checked when the model is loaded."""
    found = held.outline
    for fact in ("width", "vocabulary", "style", "sees"):
        ours, theirs = getattr(found, fact), getattr(wanted, fact)
        if None not in (ours, theirs) and ours != theirs:
            return False
    spare = (found.layers or 0) - wanted.layers if wanted.layers else 0
    if held.layout == "OpenCLIP":
        layers_fit = spare in (0, 1)  # SD 2's config leaves out the last
    else:
        layers_fit = spare <= 0 if found.kind in LANGUAGE_MODELS else spare == 0
    return is_of_kind(found, wanted) and layers_fit
