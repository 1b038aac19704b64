"""How far quantised weights move a pretrained text encoder's tokens. Takes a COCO file of captions."""

import argparse
import json
from pathlib import Path

import torch

from prebake import encoders
from prebake.encoders.base import Environment
from prebake.store.format.shard import MAIN

MODELS = ("google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct")
WAYS = (("bf16", None), ("fp32", "int8"), ("bf16", "int8"), ("fp32", "nf4"), ("bf16", "nf4"))


def tokens(model: str, captions: list[str], precision: str, quantize: str | None) -> torch.Tensor:
    encoder = encoders.Text(model, precision=precision, quantize=quantize)._prepare(Environment(torch.device("cpu")))
    with encoder.open() as encode, torch.no_grad():
        output = encode(captions)
    return torch.cat([row[:length] for row, length in zip(output.fields[MAIN], output.lengths, strict=True)]).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=Path)
    annotations = json.loads(parser.parse_args().captions.read_bytes())["annotations"]
    captions = [annotation["caption"] for annotation in annotations[:64]]
    for model in MODELS:
        exact = tokens(model, captions, "fp32", None)
        print(f"{model}: {len(captions)} captions, {len(exact)} tokens")
        for precision, quantize in WAYS:
            errors = (tokens(model, captions, precision, quantize) - exact).norm(dim=1) / exact.norm(dim=1)
            print(f"  {precision} {quantize or '':4}  mean {errors.mean():.1%}  worst {errors.max():.1%}")


if __name__ == "__main__":
    main()
