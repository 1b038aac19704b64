"""The spot check's margins: how far rounding moves an entry, and how far a changed model does. Takes a COCO folder."""

import argparse
import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from harness import scratch
from torch.nn.attention import SDPBackend, sdpa_kernel

import prebake
from prebake import encoders
from prebake._devices import resolve_device
from prebake.builder.cases import stored_cases
from prebake.builder.hashing import Hasher
from prebake.builder.plan import Plan
from prebake.builder.recipe import Options
from prebake.builder.row_making import list_items, make_rows
from prebake.builder.spot_check import Case, Comparison, Entry, spot_check
from prebake.encoders.base import Encoder, Environment
from prebake.encoders.models.precision import PRECISIONS
from prebake.sources.base import Scan
from prebake.sources.detect import as_source
from prebake.store.storage.locate import storage_at

LAYERS = (torch.nn.Linear, torch.nn.Conv2d)
Change = Callable[[torch.nn.Module], AbstractContextManager[object]]


@contextmanager
def hooked(model: torch.nn.Module, hook: Callable[..., torch.Tensor], only: str = "") -> Iterator[None]:
    layers = [layer for name, layer in model.named_modules() if isinstance(layer, LAYERS) and only in name.lower()]
    handles = [layer.register_forward_hook(hook) for layer in layers]
    yield
    for handle in handles:
        handle.remove()


def tf32(tensor: torch.Tensor) -> torch.Tensor:
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def as_a_gpu_might(layer: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """TF32 products in fp32. In 16 bits, other sums and a bias added after rounding."""
    values, weight = inputs[0].float(), layer.weight.float()
    if output.dtype == torch.float32:
        values, weight = tf32(values), tf32(weight)
    if isinstance(layer, torch.nn.Conv2d):
        return layer._conv_forward(values, weight, None).to(output.dtype) + layer.bias[:, None, None]
    return (values @ weight.T).to(output.dtype) + (0 if layer.bias is None else layer.bias)


@contextmanager
def other_kernels(model: torch.nn.Module) -> Iterator[None]:
    with hooked(model, as_a_gpu_might), sdpa_kernel(SDPBackend.MATH):
        yield


def lora(share: float) -> Change:
    """Of rank 8 on the attention layers, with `share` of each weight's norm."""

    @cache
    def delta_of(layer: torch.nn.Linear) -> torch.Tensor:
        random = torch.Generator().manual_seed(layer.weight.numel())
        down = torch.randn(layer.in_features, 8, generator=random)
        up = torch.randn(8, layer.out_features, generator=random)
        delta = down @ up
        delta *= share * layer.weight.float().norm().cpu() / delta.norm()
        return delta.T.contiguous()

    def add(layer: torch.nn.Linear, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        # On a CPU, `linear` is several times as quick in fp16 as `@`.
        return output + torch.nn.functional.linear(inputs[0], delta_of(layer).to(output))

    return partial(hooked, hook=add, only="attention")


def lay_out(coco: Path, folder: Path, count: int) -> Path:
    notes = json.loads((coco / "captions.json").read_text())
    captions = {note["image_id"]: note["caption"] for note in notes["annotations"]}
    folder.mkdir()
    for image in notes["images"][:count]:
        path = Path(shutil.copy(coco / "images" / image["file_name"], folder))
        path.with_suffix(".txt").write_text(captions[image["id"]])
    return folder


def all_cases(source: Path, encoder: Encoder) -> list[Case]:
    """Every entry of a build on the CPU, in batches of 16, with its input."""
    folder, scan = source.with_name("cache"), Scan()
    shutil.rmtree(folder, ignore_errors=True)
    prebake.build(source, folder, encoders=encoder, size=224, device="cpu", batch_size=16)
    prepared, storage = encoder._prepare(Environment(torch.device("cpu"))), storage_at(folder)
    options = Options(224)
    items = list_items(as_source(source), scan, options)
    hasher = Hasher(scan.memo, scan.cores, items.count, keeps=False)
    rows = make_rows(items, [prepared], options, options.resolutions([prepared]), scan, hasher)
    plan = Plan(rows, [prepared], storage, scan, retry=False)
    return list(stored_cases(plan, plan.encoders[0], storage, items.count))


def checks(encoder: Encoder, cases: list[Case], device: str = "cpu") -> list[Comparison]:
    """Three entries at a time, as a build takes them."""
    prepared = encoder._prepare(Environment(resolve_device(device)))
    with prepared.open() as encode:
        return [spot_check(prepared, encode, cases[start : start + 3]) for start in range(0, len(cases) - 2, 3)]


def blank(entry: Entry) -> Entry:
    return {name: replace(tensor, data=tensor.data * 0) for name, tensor in entry.items()}


def spread(values: list[float]) -> str:
    return f"{min(values):.2%} to {max(values):.2%}"


def main(coco: Path, count: int, device: str) -> None:
    changes: dict[str, tuple[Change, str]] = {
        "batches of 1": (nullcontext, "cpu"),
        "other kernels": (other_kernels, "cpu"),
    }
    if device != "cpu":
        changes[f"on {device}"] = nullcontext, device
    changes |= {f"LoRA of {share:.0%}": (lora(share), "cpu") for share in (0.01, 0.03)}
    models = {
        "DINOv2-small": (encoders.Features, transformers.AutoModel.from_pretrained("facebook/dinov2-small")),
        "T5-small": (encoders.Text, transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")),
    }
    with scratch() as work:
        source = lay_out(coco, work / "photos", count)
        for (name, (kind, model)), precision in itertools.product(models.items(), PRECISIONS):
            encoder = kind(model, precision=precision)
            cases = all_cases(source, encoder)
            # A check works its tolerance out in full only when it fails.
            failed = checks(encoder, [case._replace(stored=blank(case.stored)) for case in cases])
            print(f"{name} in {precision}: tolerance {spread([each.tolerance for each in failed])}")
            for label, (change, where) in changes.items():
                with change(model):
                    found = checks(encoder, cases, where)
                alarms = f"{sum(not each.agrees for each in found)} of {len(found)} checks fail"
                print(f"  {label}: {spread([each.difference for each in found])} off; {alarms}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="a folder with images/ and captions.json")
    parser.add_argument("--count", type=int, default=55)
    parser.add_argument("--device", default="cpu", help="also compare this device with the CPU")
    arguments = parser.parse_args()
    main(arguments.coco, arguments.count, arguments.device)
