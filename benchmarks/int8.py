"""The int8 codec against 16 bits, through real builds. Linux only.

Error: the disk, and each token's relative error, for pretrained models on a folder of captioned pictures.
Loading: shuffled batches of 64 texts of about 77 x 768 values. Warm is a later epoch. Cold is a first epoch, with
opening, after the files are dropped from the page cache.
"""

import argparse
from collections import defaultdict, deque
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import evict, interleave, rate, ratio, scratch, timed

import prebake
from prebake import encoders, sources
from prebake.encoders.base import Encoder
from prebake.maintenance.info import describe

T5, DINO, SMOL = "google-t5/t5-small", "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
CODECS = ("raw", "int8")
MOST_DISK, MOST_ERROR = 0.55, 0.012


def middle_layer(codec: str) -> Encoder:
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(SMOL), transformers.AutoModel.from_pretrained(SMOL)

    def states(module: Any, captions: list[str]) -> list[torch.Tensor]:
        tokens = tokenizer(captions, padding=True, return_tensors="pt").to(module.device)
        layers = module(**tokens, output_hidden_states=True).hidden_states
        return [row[real] for row, real in zip(layers[len(layers) // 2], tokens["attention_mask"].bool(), strict=True)]

    return encoders.Module("smol", model, inputs=("caption",), fn=states, role="text", codec=codec)


def tokens_of(cache: Path, name: str) -> torch.Tensor:
    """Of each row's first variant, without padding."""
    rows = prebake.open(cache, None)
    return torch.cat([row[name][row.get(f"{name}_mask", ...)] for row in rows])


def errors(work: Path, folder: Path) -> None:
    sizes = {}
    for codec in CODECS:
        wanted = [
            encoders.Text(T5, name="t5", codec=codec),
            encoders.Features(DINO, name="dino", codec=codec),
            middle_layer(codec),
        ]
        prebake.build(folder, work / codec, encoders=wanted, size=224)
        sizes[codec] = {encoder["name"]: encoder["bytes"] for encoder in describe(work / codec)["encoders"]}
    print("\n| Model | Against | Tokens | Largest value | Disk | Mean error | Worst error |\n" + "|---" * 7 + "|")
    for name, title in (("t5", T5), ("dino", DINO), ("smol", f"{SMOL}, middle layer")):
        exact, found = (tokens_of(work / codec, name) for codec in CODECS)
        error = (found.float() - exact.float()).norm(dim=1) / exact.float().norm(dim=1)
        cells = [
            title,
            str(exact.dtype).removeprefix("torch."),
            f"{len(exact):,}",
            f"{exact.abs().max():,.0f}",
            f"{sizes['int8'][name] / sizes['raw'][name]:.3f}",
            f"{error.mean():.2%}",
            f"{error.max():.2%}",
        ]
        print(f"| {' | '.join(cells)} |")
    print(f"| Target | | | | {MOST_DISK} | {MOST_ERROR:.1%} | |")


def build_texts(work: Path, rows: int) -> None:
    """With a model of no layers, since only the size of its output matters."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=0)).eval()
    source = sources.Tensors({"row": torch.arange(rows), "caption": [f"{row}" + " cat" * 73 for row in range(rows)]})
    for codec in CODECS:
        text = encoders.Text(model, tokenizer, 77, dtype="bf16", precision="fp32", codec=codec)
        prebake.build(source, work / codec, encoders=text)


def drain(loader: prebake.Loader) -> None:
    deque(loader, 0)


def loading(work: Path, options: argparse.Namespace) -> None:
    build_texts(work, options.rows)
    torch.set_num_threads(1)

    def loader(codec: str, **settings: Any) -> prebake.Loader:
        return prebake.Loader(prebake.open(work / codec), 64, columns=["text"], device=options.device, **settings)

    def cold(**settings: Any) -> dict[str, list[float]]:
        seconds = defaultdict(list)
        for turn in range(options.rounds):
            for codec in CODECS[::-1] if turn % 2 else CODECS:
                evict(work / codec)
                seconds[codec].append(timed(lambda codec=codec: drain(loader(codec, **settings))))
        return seconds

    def warm(**settings: Any) -> dict[str, list[float]]:
        return interleave({codec: partial(drain, loader(codec, **settings)) for codec in CODECS}, options.rounds)

    print("\n| Thousands of rows a second | 16 bits | int8 | int8, against 16 bits |\n|---|---|---|---|")
    races = {
        "Cold": cold,
        "Cold, `pread`": partial(cold, read="pread"),
        "Warm": warm,
        "Warm, `pread`": partial(warm, read="pread"),
        "Warm, `preload`": partial(warm, preload=True),
    }
    for name, race in races.items():
        seconds = race()
        rates = [f"{rate(options.rows, seconds[codec]) / 1000:,.1f}" for codec in CODECS]
        print(f"| {name} | {' | '.join(rates)} | {ratio(seconds['int8'], seconds['raw'])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="captioned pictures, without which only loading is timed")
    parser.add_argument("--rows", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device")
    options = parser.parse_args()
    with scratch() as work:
        if options.folder:
            errors(work / "error", options.folder)
        loading(work / "loading", options)


if __name__ == "__main__":
    main()
