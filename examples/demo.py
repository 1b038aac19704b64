"""Cache scikit-image's photographs through DINOv2 and T5, rebuild, edit a caption, and read a batch."""

import shlex
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import torch

import prebake

# Model-labelled.
CAPTIONS = {
    "astronaut.png": "An astronaut in an orange suit smiles beside a flag and a model of the space shuttle.",
    "brick.png": "A grey photograph of bricks laid in long rows.",
    "camera.png": "A man in a dark coat looks through a camera on a tripod, in black and white.",
    "chelsea.png": "A close-up of a tabby cat's face.",
    "coffee.png": "A cup of espresso on a red saucer, with a spoon, on a wooden table.",
    "coins.png": "Four rows of old coins on a dark background.",
    "grass.png": "A grey photograph of tangled grass.",
    "gravel.png": "A grey photograph of small stones.",
    "hubble_deep_field.jpg": "Hundreds of distant galaxies against black space.",
    "moon.png": "Craters on the grey surface of the moon.",
    "motorcycle_left.png": "A red motorcycle parked in a garage.",
    "rocket.jpg": "A white rocket on its launch pad at dusk, between tall towers.",
}


def lay_out(photos: Path) -> None:
    photos.mkdir(parents=True, exist_ok=True)
    for name, caption in CAPTIONS.items():
        (photos / name).write_bytes((resources.files("skimage") / "data" / name).read_bytes())
        (photos / name).with_suffix(".txt").write_text(caption)


def run(title: str, *arguments: str) -> None:
    print(f"\n# {title}\n$ prebake {shlex.join(arguments)}", flush=True)
    if subprocess.run([sys.executable, "-m", "prebake", *arguments], check=False).returncode:
        sys.exit(1)


def main(folder: Path) -> None:
    photos, cache = folder / "photos", folder / "cache"
    lay_out(photos)
    if (cache / "prebake.json").exists():
        shutil.rmtree(cache)
    build = ["build", str(photos), str(cache), "--features", "facebook/dinov2-small", "--text", "google-t5/t5-small"]
    run("The first build encodes everything", *build)
    run("A rebuild encodes nothing", *build)
    (photos / "chelsea.txt").write_text("A tabby cat with green eyes and a pink nose.")
    run("After a caption is edited, one caption is encoded", *build)
    run("What the cache holds", "info", str(cache))
    print("\n# A batch")
    for name, value in next(iter(prebake.Loader(prebake.open(cache), batch_size=4))).items():
        print(f"{name:16}", f"{value.dtype} {tuple(value.shape)}" if isinstance(value, torch.Tensor) else value)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
