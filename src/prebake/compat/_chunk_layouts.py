"""How bevy_zeroverse lays samples out in a chunk, as of its commit a6a29ab.

The first layout has a tensor for each sample and field, such as `0_color`. Later ones have a tensor for each field,
samples first, except that:

- pictures may be JPEG files, `color_jpg_0` and so on, in the order of `color_shape`, which is (N, T, V, H, W, C);
- the voxels of all samples lie end to end, and `ovoxel_offsets` has each sample's start and length;
- lists of names are JSON, and most are the whole chunk's.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import simplejpeg  # type: ignore[import-untyped]
import torch

from prebake.compat._chunks import Sample, read_chunk, unsupported
from prebake.errors import gist, listed
from prebake.media import limits
from prebake.media.limits import Unusable

_BY_SAMPLE = re.compile(r"(\d+)_(.+)", re.DOTALL)
_JPEG = re.compile(r"(.+)_jpg_(\d+)", re.DOTALL)
# Every sample has these or none has, so they tell how many there are.
_CERTAIN = ("color", "depth", "normal", "world_from_view", "view_from_world", "fovy", "near", "far", "time")
_VOXELS = ("ovoxel_coords", "ovoxel_dual_vertices", "ovoxel_intersected", "ovoxel_base_color", "ovoxel_semantic")
_VOXEL_LABELS = "ovoxel_semantic_labels"
_OFFSETS = dict.fromkeys(_VOXELS, "ovoxel_offsets") | {_VOXEL_LABELS: "ovoxel_semantic_label_offsets"}
_SHARED_NAMES = ("object_obb_class_names", "human_pose_bone_names")
_SHARED_PARENTS = "human_pose_bone_parents"


@dataclass(frozen=True)
class Jpegs:
    """One sample's pictures of one field."""

    files: Sample  # by key, in order
    steps: int

    def decode(self) -> torch.Tensor:
        """uint8 (T, V, H, W, 3). The size is the files' own: the chunk notes only its first sample's."""
        pictures = [_decode(key, file.numpy().tobytes()) for key, file in self.files.items()]
        if len({picture.shape for picture in pictures}) > 1:
            raise unsupported("its views differ in size")
        return torch.unflatten(torch.stack(pictures), 0, (self.steps, -1))


def _decode(key: str, content: bytes) -> torch.Tensor:
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
        if height * width > limits.PICTURE_PIXELS:
            raise Unusable(f"its {key} has more than {limits.PICTURE_PIXELS:,} pixels")
        return torch.from_numpy(simplejpeg.decode_jpeg(content, fastdct=False, fastupsample=False, strict=True))
    except ValueError as error:
        raise Unusable(f"its {key} is not a whole JPEG ({gist(error)})") from error


@dataclass
class ChunkSample:
    tensors: Sample = field(default_factory=dict)  # views of the chunk's
    jpegs: dict[str, Jpegs] = field(default_factory=dict)
    lists: dict[str, Any] = field(default_factory=dict)


@dataclass
class Chunk:
    samples: list[ChunkSample]
    unused: dict[str, str] = field(default_factory=dict)  # why, by key


def split_chunk(path: Path) -> Chunk:
    """Its samples, with no picture decoded yet. Raises Unusable."""
    flat = read_chunk(path)
    if _is_by_sample(flat):
        return Chunk([ChunkSample(tensors) for tensors in _by_sample(flat)])
    jpegs = _take_jpegs(flat)
    chunk = Chunk([ChunkSample() for _ in range(_count(flat, jpegs))])
    for name, pictures in jpegs.items():
        for sample, own in zip(chunk.samples, pictures, strict=True):
            sample.jpegs[name] = own
    for key in flat:
        try:
            _share_out(key, flat, chunk.samples)
        except Unusable as error:
            chunk.unused[key] = str(error)
    return chunk


def stacked_fields(path: Path) -> Sample:
    """What that tool's own reader gives: each field with its samples first, and JPEG files as floats from 0 to 1."""
    flat = read_chunk(path)
    if _is_by_sample(flat):
        samples = _by_sample(flat)
        try:
            return {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}
        except RuntimeError as error:
            raise Unusable("its samples differ in shape. Use load_chunk") from error
    for name, pictures in _take_jpegs(flat).items():
        flat[name] = _stack_centres([own.decode() for own in pictures]).float().div_(255)
    return flat


def _stack_centres(samples: list[torch.Tensor]) -> torch.Tensor:
    """Cropped to the least height and width."""
    height = min(sample.shape[2] for sample in samples)
    width = min(sample.shape[3] for sample in samples)
    centres = []
    for sample in samples:
        top, left = (sample.shape[2] - height) // 2, (sample.shape[3] - width) // 2
        centres.append(sample[:, :, top : top + height, left : left + width])
    return torch.stack(centres)


def _is_by_sample(flat: Sample) -> bool:
    return all(map(_BY_SAMPLE.fullmatch, flat))


def _matches(pattern: re.Pattern[str], keys: Iterable[str]) -> list[re.Match[str]]:
    return [match for key in keys if (match := pattern.fullmatch(key))]


def _by_sample(flat: Sample) -> list[Sample]:
    samples: dict[int, Sample] = {}
    for match in _matches(_BY_SAMPLE, flat):
        samples.setdefault(int(match[1]), {})[match[2]] = flat[match[0]]
    if len({frozenset(sample) for sample in samples.values()}) != 1:
        raise unsupported("its samples differ in their fields" if samples else "it holds no tensors")
    return [samples[number] for number in sorted(samples)]


def _take_jpegs(flat: Sample) -> dict[str, list[Jpegs]]:
    """Each field's pictures by sample. Their keys leave `flat`."""
    keys: dict[str, list[str]] = {}
    for match in sorted(_matches(_JPEG, flat), key=lambda match: int(match[2])):
        keys.setdefault(match[1], []).append(match[0])
    if "color" not in keys and _is_shape(flat.get("color_shape")):
        del flat["color_shape"]  # the Rust writer notes it even when no colour was rendered
    return {name: _take_field(flat, name, own) for name, own in keys.items()}


def _is_shape(values: torch.Tensor | None) -> bool:
    return values is not None and values.shape == (6,) and not values.is_floating_point() and min(values.tolist()) > 0


def _take_field(flat: Sample, name: str, keys: list[str]) -> list[Jpegs]:
    if not _is_shape(flat.get(f"{name}_shape")):
        raise unsupported(f"{keys[0]} comes with no {name}_shape of six sizes, (N, T, V, H, W, C)")
    count, steps, views = flat.pop(f"{name}_shape").tolist()[:3]
    per_sample = steps * views
    if len(keys) != count * per_sample:
        raise unsupported(f"{name}_shape speaks of {count * per_sample} pictures, and there are {len(keys)}")
    if odd := [key for key in keys if flat[key].dtype != torch.uint8]:
        raise unsupported(f"{odd[0]} is {flat[odd[0]].dtype}, and not a file's bytes")
    groups = [keys[start : start + per_sample] for start in range(0, len(keys), per_sample)]
    return [Jpegs({key: flat.pop(key) for key in group}, steps) for group in groups]


def _count(flat: Sample, jpegs: dict[str, list[Jpegs]]) -> int:
    counts = {name: len(flat[name]) for name in _CERTAIN if name in flat and flat[name].ndim}
    counts |= {name: len(pictures) for name, pictures in jpegs.items()}
    if not counts:
        raise unsupported(f"it has neither color nor cameras, but {listed(sorted(flat))}")
    if len(set(counts.values())) > 1:
        raise unsupported(f"its tensors differ in their number of samples, {counts}")
    if not (count := max(counts.values())):
        raise unsupported("it holds no samples")
    return count


def _share_out(key: str, flat: Sample, samples: list[ChunkSample]) -> None:
    """Give each sample its part of a tensor."""
    values = flat[key]
    if key in _OFFSETS.values():
        return
    if key in (*_SHARED_NAMES, _SHARED_PARENTS):
        shared = values.tolist() if key == _SHARED_PARENTS else _names(values)
        for sample in samples:
            sample.lists[key] = shared
        return
    if key in _OFFSETS:
        parts = torch.split(values, _lengths(key, flat, len(samples)))
    elif values.shape[:1] == (len(samples),):
        parts = values.unbind()
    else:
        # The Python writer passes over a sample with no boxes or people, and does not note which that was.
        raise Unusable(f"its shape is {tuple(values.shape)}, which does not say whose it is of {len(samples)} samples")
    for sample, part in zip(samples, parts, strict=True):
        if key == _VOXEL_LABELS:
            sample.lists[key] = _names(part)
        else:
            sample.tensors[key] = part


def _lengths(key: str, flat: Sample, count: int) -> list[int]:
    """The starts are not used, since one writer counts them in numbers where the others count voxels."""
    offsets = flat.get(_OFFSETS[key])
    if offsets is None or offsets.shape != (count, 2):
        raise Unusable(f"it comes with no {_OFFSETS[key]} of the shape ({count}, 2)")
    lengths: list[int] = offsets[:, 1].long().tolist()
    if min(lengths) < 0 or flat[key].shape[:1] != (sum(lengths),):
        raise Unusable(f"its length is not that which {_OFFSETS[key]} gives")
    return lengths


def _names(values: torch.Tensor) -> Any:
    try:
        return _parsed(values.numpy().tobytes() or b"[]")
    except (ValueError, TypeError, RecursionError) as error:
        raise Unusable("it is not JSON") from error


@lru_cache(maxsize=64)
def _parsed(content: bytes) -> Any:
    """Remembered, so that the many rows with the same names hold one list."""
    return json.loads(content)
