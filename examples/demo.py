"""Cache scikit-image's photographs and their T5 text, edit a caption, train a small model, and draw with it."""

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


def run(title: str, module: str, *arguments: str) -> None:
    shown = "prebake" if module == "prebake" else f"python -m {module}"
    print(f"\n# {title}\n$ {shown} {shlex.join(arguments)}", flush=True)
    if subprocess.run([sys.executable, "-m", module, *arguments], check=False).returncode:
        sys.exit(1)


def main(folder: Path) -> None:
    photos, cache, out = folder / "photos", folder / "cache", folder / "run"
    lay_out(photos)
    if (cache / "prebake.json").exists():
        shutil.rmtree(cache)
    (out / "checkpoint.pt").unlink(missing_ok=True)
    build = ["build", str(photos), str(cache), "--pixels", "--text", "google-t5/t5-small", "--size", "48"]
    run("The first build encodes everything", "prebake", *build)
    run("A rebuild encodes nothing", "prebake", *build)
    (photos / "chelsea.txt").write_text("A tabby cat with green eyes and a pink nose.")
    run("After a caption is edited, one caption is encoded", "prebake", *build)
    print("\n# A batch")
    for name, value in next(iter(prebake.Loader(prebake.open(cache), batch_size=4))).items():
        print(f"{name:16}", f"{value.dtype} {tuple(value.shape)}" if isinstance(value, torch.Tensor) else value)
    example, folders = "examples.latent_diffusion", [str(cache), str(out)]
    train = [f"{example}.train", *folders, "--batch-size", "12", "--caption-dropout", "0"]
    run("A small model learns the photographs by heart, in a few minutes", *train, "--steps", "600", "--rate", "2e-3")
    run("It goes on from its checkpoint, at a lower rate", *train, "--steps", "800", "--rate", "4e-4")
    run("It draws each caption", f"{example}.sample", *folders)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
