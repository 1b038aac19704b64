"""A whole `prebake.build` against a plain loop, and against the tuned model's bare forward pass.

The plain loop is PIL, batch 8, fp32, the default layout and padded text, and saves one file at the end.
Both sides are handed loaded models. prebake's time includes hashing the weights and files, and the commit.
"""

import argparse
import copy
import itertools
from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from diffusers import AutoencoderKL
from harness import interleave, rate, ratio, scratch
from PIL import Image, ImageOps

import prebake
from prebake import encoders

_numbers = itertools.count()


def photographs(folder: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """Real photographs, enlarged, with a sensor's grain so that the JPEGs are as large as a camera's."""
    folder.mkdir()
    random = np.random.default_rng(0)
    grain = random.normal(0, 4, (size[1], size[0], 3)).astype(np.int16)
    names = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
    bases = [Image.open(str(resources.files("skimage") / "data" / name)).convert("RGB").resize(size) for name in names]
    words = ["a", "photo", "of", "the", "small", "red", "cat", "on", "table", "near", "window", "with", "light"]
    for number in range(count):
        pixels = (np.asarray(bases[number % 4]) + np.roll(grain, number, 0)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:04}.jpg", quality=90)
        (folder / f"{number:04}.txt").write_text(" ".join(random.choice(words, random.integers(8, 28))))
    return sorted(folder.glob("*.jpg"))


def read(paths: list[Path], size: int, device: str) -> torch.Tensor:
    crops = [ImageOps.fit(Image.open(path).convert("RGB"), (size, size), Image.Resampling.LANCZOS) for path in paths]
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous().to(device).float() / 127.5 - 1


def plain(paths: list[Path], encode: Callable[[list[Path]], torch.Tensor]) -> Callable[[], None]:
    def loop() -> None:
        results = [encode(paths[start : start + 8]).half().cpu() for start in range(0, len(paths), 8)]
        torch.save(torch.cat(results), paths[0].parent.parent / "plain.pt")

    return loop


def ours(paths: list[Path], encoder: Any, size: int | None, device: str) -> Callable[[], object]:
    folder = paths[0].parent
    return lambda: prebake.build(
        folder, folder.parent / f"cache-{next(_numbers)}", encoders=encoder, size=size, device=device
    )


def bare(vae: Any, dtype: torch.dtype, count: int, size: int, device: str) -> Callable[[], None]:
    """The forward pass alone, channels-last, at the quickest of several batch sizes."""
    tuned = torch.nn.Module.to(copy.deepcopy(vae), dtype=dtype, memory_format=torch.channels_last)
    sizes = (1, 2, 4, 8) if device == "cpu" else (8, 16, 32)
    inputs = torch.randn(sizes[-1], 3, size, size).to(device, dtype, memory_format=torch.channels_last)

    def run(batch: int, total: int) -> None:
        for _ in range(total // batch):
            tuned.encode(inputs[:batch])

    trials = interleave({str(batch): partial(run, batch, sizes[-1]) for batch in sizes}, 1)
    return partial(run, int(min(trials, key=lambda batch: trials[batch])), count)


def stable_vae() -> Any:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).eval()


def latents(work: Path, device: str, rounds: int) -> None:
    count, size = (32, 256) if device == "cpu" else (512, 512)
    paths = photographs(work / "ordinary", count, (1024, 768))
    vae = stable_vae().to(device)
    rivals = {"plain": plain(paths, lambda some: vae.encode(read(some, size, device)).latent_dist.parameters)}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        rivals[name] = ours(paths, encoders.Latents(vae, precision=name), size, device)
        rivals[f"bare {name}"] = bare(vae, dtype, count, size, device)
    seconds = interleave(rivals, rounds, warm=device != "cpu")
    print(f"SD-sized VAE, {count} photos at {size}: the plain loop does {rate(count, seconds['plain']):.2f} a second")
    for name in ("fp32", "bf16"):
        own = seconds[name]
        against = f"{ratio(own, seconds['plain'])} x plain, {ratio(own, seconds[f'bare {name}'])} x bare forward"
        print(f"  {name}: {rate(count, own):.2f} a second, {against}")


def compare(title: str, paths: list[Path], rivals: dict[str, Callable[[], object]], rounds: int) -> None:
    seconds = interleave(rivals, rounds)
    print(f"{title}: the plain loop does {rate(len(paths), seconds['plain']):.1f} a second")
    for name in ("fp32", "bf16"):
        own = seconds[name]
        print(f"  {name}: {rate(len(paths), own):.1f} a second, {ratio(own, seconds['plain'])} x plain")


def features(work: Path, device: str, rounds: int) -> None:
    paths = photographs(work / "large", 48, (4000, 3000))
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").to(device)
    rivals = {name: ours(paths, encoders.Features(model, precision=name), 224, device) for name in ("fp32", "bf16")}
    rivals["plain"] = plain(paths, lambda some: model(read(some, 224, device))[0][:, 1:])
    megabytes = sum(path.stat().st_size for path in paths) / len(paths) / 1e6
    compare(f"DINOv2-small, 48 JPEGs of 12 megapixels ({megabytes:.1f} MB)", paths, rivals, rounds)


def text(work: Path, device: str, rounds: int) -> None:
    paths = photographs(work / "captioned", 256, (32, 32))
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small").to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")

    def padded(some: list[Path]) -> torch.Tensor:
        captions = [path.with_suffix(".txt").read_text() for path in some]
        return model(**tokenizer(captions, padding="max_length", max_length=256, return_tensors="pt").to(device))[0]

    rivals = {
        name: ours(paths, encoders.Text(model, tokenizer, 256, precision=name), None, device)
        for name in ("fp32", "bf16")
    }
    compare("T5-small, 256 captions of about 20 tokens", paths, rivals | {"plain": plain(paths, padded)}, rounds)


if __name__ == "__main__":
    cases = {"latents": latents, "features": features, "text": text}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with scratch() as work, torch.no_grad():
        for name in [options.only] if options.only else cases:
            cases[name](work, options.device, options.rounds)
