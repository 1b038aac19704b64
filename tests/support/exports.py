"""A small cache of each family that can be exported, and readers of an export that go by the trainers' own naming."""

import json
import tomllib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open

import prebake
from prebake import encoders, sources
from support import edit_pipelines, models, pipelines, recent_pipelines
from support.files import noise, put

CAPTIONS = {"a.png": "a red cat", "b.png": 'the dog sits on the mat and "runs"'}


class Case(NamedTuple):
    to: str
    make: object
    references: int = 0
    frames: int = 0  # of a.png. b.png is always a still
    size: tuple = (64, 32)


def _wan_22_from_picture():
    pipeline = pipelines.make("wan 5b i2v")
    pipeline.register_to_config(expand_timesteps=False)
    return pipeline


def _of(module, name):
    return partial(module.make, name)


CASES = {
    "qwen-image": Case("musubi", _of(pipelines, "qwen")),
    "qwen-image-edit": Case("musubi", _of(edit_pipelines, "qwen-image-edit"), references=1),
    "qwen-image-edit-plus": Case("musubi", _of(edit_pipelines, "qwen-image-edit-plus"), references=2),
    "z-image": Case("musubi", _of(recent_pipelines, "z-image")),
    "flux2": Case("musubi", _of(pipelines, "flux2")),
    "klein": Case("musubi", _of(pipelines, "klein"), references=2),
    "kontext": Case("musubi", _of(edit_pipelines, "kontext"), references=1),
    "krea2": Case("musubi", _of(recent_pipelines, "krea2")),
    "wan": Case("musubi", _of(pipelines, "wan"), frames=5),
    "wan i2v": Case("musubi", _of(pipelines, "wan i2v"), frames=5),
    "wan 2.2-i2v": Case("musubi", _wan_22_from_picture, frames=5),
    "hunyuan-video": Case("musubi", _of(pipelines, "hunyuan"), frames=5),
    "hunyuan-video-1.5": Case("musubi", _of(recent_pipelines, "hunyuan-video-1.5"), frames=5),
    "hunyuan-video-1.5 i2v": Case("musubi", _of(recent_pipelines, "hunyuan-video-1.5 i2v"), frames=5),
    "sd": Case("sd-scripts", models.stable_diffusion, size=(64, 64)),
    "sdxl": Case("sd-scripts", _of(pipelines, "sdxl")),
    "sd3": Case("sd-scripts", _of(pipelines, "sd3")),
    "flux": Case("sd-scripts", _of(pipelines, "flux")),
    "chroma": Case("sd-scripts", _of(recent_pipelines, "chroma")),
    "lumina2": Case("sd-scripts", _of(recent_pipelines, "lumina2")),
    "anima": Case("sd-scripts", _of(recent_pipelines, "anima")),
}


def frames_of(case, id):
    """What the row's file shows, as (frames, height, width, 3)."""
    count = case.frames if case.frames and id == "a.png" else 1
    return np.stack([noise(10 * list(CAPTIONS).index(id) + frame, case.size) for frame in range(count)])


def references_of(case, id):
    """b.png has one at most, so that the rows differ where the family allows it."""
    count = case.references if id == "a.png" else min(case.references, 1)
    return [noise(100 + 10 * list(CAPTIONS).index(id) + number, case.size) for number in range(count)]


def build(case, pipeline, root, **options):
    for id, caption in CAPTIONS.items():
        first, *others = map(Image.fromarray, frames_of(case, id))
        put(root / "photos" / id, first, caption=caption, save_all=bool(others), append_images=others, duration=125)
        for number, pixels in enumerate(references_of(case, id)):
            put(root / "before" / f"{Path(id).stem}_{number}.png", pixels)
    source = sources.Folder(root / "photos", references=root / "before" if case.references else None)
    if case.references:
        options["reference_size"] = "target"
    if case.frames:
        options["clips"] = prebake.Clips(case.frames, fps=8)
    encoder = encoders.from_pipeline(pipeline, precision="fp32", dtype="float32")
    prebake.build(source, root / "cache", encoders=encoder, size=case.size, device="cpu", **options)
    return root / "cache"


def klein_9b():
    """Three layers of this width are what tells the 9B model's text from the 4B's."""
    import transformers

    pipeline = pipelines.make("klein")
    config = transformers.Qwen3Config(**pipelines.LANGUAGE | {"hidden_size": 4096, "num_hidden_layers": 3})
    pipeline.register_modules(text_encoder=models.seeded(lambda: transformers.Qwen3ForCausalLM(config)))
    return encoders.from_pipeline(pipeline, max_length=8, text_encoder_out_layers=(0, 1, 2))


class Item(NamedTuple):
    """One row, as a trainer would find it."""

    caption: str
    size: tuple
    repeats: int
    latents: dict
    text: dict
    latents_path: Path
    text_path: Path | None


def config_of(folder):
    return tomllib.loads((folder / "dataset.toml").read_text("utf-8"))


def _tensors(path):
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118


def musubi_items(folder):
    items = []
    for dataset in config_of(folder)["datasets"]:
        for path in sorted(Path(dataset["cache_directory"]).glob("*.safetensors")):
            *stem, size, tag = path.stem.split("_")
            if tag == "te":
                continue
            if "video_directory" in dataset:
                stem.pop()
            text_path = path.with_name("_".join([*stem, tag, "te.safetensors"]))
            text, metadata = _tensors(text_path)
            size = tuple(map(int, size.split("x")))
            items.append(
                Item(metadata["caption1"], size, dataset["num_repeats"], _tensors(path)[0], text, path, text_path)
            )
    return items


def _arrays(path):
    with np.load(path, allow_pickle=False) as file:
        return {key: torch.from_numpy(file[key]) for key in file}


def sd_scripts_items(folder):
    items = []
    for subset in (subset for dataset in config_of(folder)["datasets"] for subset in dataset["subsets"]):
        for line in Path(subset["metadata_file"]).read_text("utf-8").splitlines():
            picture = json.loads(line)
            stem, (width, height) = Path(picture["image_path"]).stem, picture["image_size"]
            (path,) = Path(subset["image_dir"]).glob(f"{stem}_{width:04}x{height:04}_*.npz")
            text_path = next((other for other in path.parent.glob(f"{stem}_*.npz") if other != path), None)
            text = _arrays(text_path) if text_path else {}
            items.append(
                Item(picture["caption"], (width, height), subset["num_repeats"], _arrays(path), text, path, text_path)
            )
    return items


def items_by_caption(folder, to="musubi"):
    items = musubi_items(folder) if to == "musubi" else sd_scripts_items(folder)
    by_caption = {item.caption: item for item in items}
    assert len(by_caption) == len(items)
    return by_caption
