"""Which of the copies of a model's weights is loaded, going by the names of its files."""

import re
from collections.abc import Iterable

_NAME = r"[A-Za-z0-9_-]+"
_SHARD = re.compile(r"-\d+-of-\d+")
# The file that a library looks for: the weights, or an index of their shards. diffusers once had the variant before
# `.index`, and still reads that.
_HEAD = re.compile(
    rf"(?P<stem>model|pytorch_model|diffusion_pytorch_model)(?:\.(?P<whole>{_NAME}))?\.(?P<format>safetensors|bin)"
    rf"(?P<index>(?:\.(?P<early>{_NAME}))?\.index(?:\.(?P<late>{_NAME}))?\.json)?"
)
# When none is asked for. These are the same weights, which cannot be said of such as "ema".
PREFERRED = (None, "fp16", "bf16", "fp32")


def heads(names: Iterable[str], of_transformers: bool) -> dict[str | None, str]:
    """For each variant in a folder, with None for the plain files, the weights or the index that its library loads."""

    def rank(found: re.Match[str]) -> tuple[bool, bool, bool, bool, str]:
        of_diffusers = found["stem"] == "diffusion_pytorch_model"
        # Where there are both, diffusers takes the shards, and transformers the one file.
        second_choice = bool(found["index"]) != of_diffusers
        return of_diffusers == of_transformers, found["format"] == "bin", second_choice, not found["late"], found[0]

    matches = [found for name in names if not _SHARD.search(name) and (found := _HEAD.fullmatch(name))]
    best: dict[str | None, str] = {}
    for found in sorted(matches, key=rank):
        best.setdefault(found["whole"] or found["early"] or found["late"], found[0])
    return best


def variants_among(names: Iterable[str]) -> list[str]:
    return sorted(filter(None, heads(names, of_transformers=True)))


def is_index(name: str) -> bool:
    return name.endswith(".json")


def is_shard(name: str) -> bool:
    return _SHARD.search(name) is not None and name.endswith((".safetensors", ".bin"))
