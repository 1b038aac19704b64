"""The diffusion example's steps from a cache, against the same steps with the encoders run on the fly.

The VAE has Stable Diffusion's architecture and random weights. Both sides run the encoders in the same precision.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from encode import photographs, read, stable_vae
from harness import interleave, rate, ratio, scratch

import prebake
from prebake import encoders
from prebake.encoders.models.precision import has_native_bf16

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples.latent_diffusion import train
from examples.latent_diffusion.model import Denoiser

SIZE, STEPS = 256, {"cache": 12, "live": 1}  # in a round


@torch.no_grad()
def on_the_fly(paths: list[Path], models: list[Any], tokenizer: Any, size: int, device: str) -> Iterator[dict]:
    """The pictures are decoded beforehand, as if by a DataLoader's workers with cores to spare."""
    vae, t5, dino = models
    pictures, captions = read(paths, SIZE, device), [path.with_suffix(".txt").read_text() for path in paths]
    while True:
        rows = torch.randperm(len(paths))[:size]
        pixels = pictures[rows].to(vae.dtype, memory_format=torch.channels_last)
        tokens = tokenizer([captions[row] for row in rows], padding=True, return_tensors="pt").to(device)
        latents = vae.encode(pixels).latent_dist.sample().float() * vae.config.scaling_factor
        batch = {
            "latents": latents,
            "text": t5(**tokens).last_hidden_state,
            "text_mask": tokens["attention_mask"].bool(),
        }
        batch["features"] = dino(torch.nn.functional.interpolate(pixels, 252, mode="bilinear")).last_hidden_state[:, 1:]
        draws = {"s": torch.rand(size), "noise": torch.randn(latents.shape), "weight": torch.full((size,), 1 / size)}
        yield batch | {name: each.to(device) for name, each in draws.items()}


def main(device: str) -> None:
    with scratch() as work:
        args = train.parse(["", "", "--align", "0.5"])
        paths, tokenizer = (
            photographs(work / "photos", 32, (640, 480)),
            transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
        )
        dtype = torch.bfloat16 if has_native_bf16(torch.device(device)) else torch.float32
        t5, dino = (
            transformers.T5EncoderModel.from_pretrained("google-t5/t5-small"),
            transformers.AutoModel.from_pretrained("facebook/dinov2-small"),
        )
        models = [torch.nn.Module.to(each.eval(), device, dtype) for each in (stable_vae(), t5, dino)]
        torch.nn.Module.to(models[0], memory_format=torch.channels_last)
        chosen = [encoders.Latents(models[0]), encoders.Text(t5, tokenizer), encoders.Features(dino)]
        built = time.perf_counter()
        prebake.build(work / "photos", work / "cache", encoders=chosen, size=SIZE, device=device)
        built = time.perf_counter() - built
        model = Denoiser(4, 512, args.width, 384).to(device)
        optimizer, waits = torch.optim.AdamW(model.parameters(), args.rate), {"cache": [], "live": []}
        loader = train.make_loader(prebake.open(work / "cache"), args, caption_dropout=0.1, device=device)
        feeds = {"cache": loader.forever(), "live": on_the_fly(paths, models, tokenizer, args.batch_size, device)}

        def run(name: str, steps: int) -> None:
            for _ in range(steps):
                start = time.perf_counter()
                batch = next(feeds[name])
                waits[name].append(time.perf_counter() - start)
                optimizer.zero_grad()
                train.total_loss(model, batch, args).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()

        rounds = interleave({name: partial(run, name, STEPS[name]) for name in feeds}, 5)
        seconds = {name: [each / STEPS[name] for each in rounds[name]] for name in feeds}
        print(f"batch {args.batch_size} at {SIZE}, encoders in {dtype}; building {len(paths)} rows took {built:.0f} s")
        for name, each in seconds.items():
            waiting = sum(waits[name][STEPS[name] :]) / sum(rounds[name])
            print(f"{name}: {rate(1, each):.2f} steps a second, {waiting:.2%} of the time waiting for data")
        print(f"the cache is {ratio(seconds['cache'], seconds['live'])} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
