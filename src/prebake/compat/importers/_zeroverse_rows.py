"""One sample of bevy_zeroverse, arranged as prebake's scenes are."""

import torch

from prebake.compat._chunk_layouts import ChunkSample
from prebake.compat._chunks import Sample, unsupported
from prebake.errors import listed
from prebake.media.limits import Unusable

PICTURES = ("color", "depth", "normal", "position", "optical_flow")
_POSES = ("view_from_world", "world_from_view")  # either name holds camera-to-world, transposed
_BOXES = "object_obb_"
_PEOPLE = "human_pose_"
_VOXELS = "ovoxel_"
# Writers choose the narrowest type that holds a chunk's values.
_WHOLE_NUMBERS = ("ovoxel_coords", "ovoxel_semantic", "ovoxel_resolution")


def is_of_the_scene(name: str) -> bool:
    """Rather than of each view, whatever its first axes happen to be."""
    return name == "aabb" or _is_annotation(name)


def _is_annotation(name: str) -> bool:
    return name.startswith((_BOXES, _PEOPLE, _VOXELS))


def time_steps(sample: ChunkSample) -> int | None:
    """None in the layouts from before the time axis."""
    for jpegs in sample.jpegs.values():
        return jpegs.steps
    for name, values in sample.tensors.items():
        if (name in PICTURES and values.ndim == 5) or (name in _POSES and values.ndim == 4):
            return len(values)
    return None


def scene_row(sample: ChunkSample) -> Sample:
    """Copies, which do not keep the chunk in memory."""
    row = {name: jpegs.decode() for name, jpegs in sample.jpegs.items()}
    row |= {name: values.clone() for name, values in sample.tensors.items() if not _is_annotation(name)}
    has_time = time_steps(sample) is not None
    pictures = [name for name in dict.fromkeys([*PICTURES, *sample.jpegs]) if name in row]
    if not pictures:
        raise unsupported(f"there is no picture among {listed(sorted(row), 20)}")
    first = pictures[0]
    if row[first].ndim != 4 + has_time or row[first].shape[-1] not in ((3, 4) if first == "color" else (1, 3, 4)):
        shape = tuple(row[first].shape)
        raise unsupported(f"its {first} is {shape}, and not ([T,] V, H, W, C)")
    if has_time:
        row = _steps_as_views(row, row[first].shape[:2])
    views, height, width, _ = row[first].shape
    for name in pictures:
        # Without a time axis, a position is an unknown field as it always was, and so keeps its entries.
        if row[name].ndim == 4 and (has_time or name in PICTURES[:3]):
            row[name] = row[name][..., 0] if row[name].shape[-1] == 1 else row[name][..., :3].movedim(-1, 1)
    if poses := [row.pop(name) for name in _POSES if name in row]:
        row |= _poses(poses[0].float().mT)
    if "fovy" in row:
        if row["fovy"].numel() != views:
            raise unsupported(f"it has {views} views, and {row['fovy'].numel()} of fovy")
        row["fovy"] = row["fovy"].float().reshape(views)
        row["intrinsics"] = _intrinsics(row["fovy"], height, width)
    return row | annotations(sample)


def _steps_as_views(row: Sample, steps_and_views: torch.Size) -> Sample:
    """A scene stays one row, so that no split holds some of its moments and another the rest."""
    return {
        name: values.flatten(0, 1) if values.shape[:2] == steps_and_views and not is_of_the_scene(name) else values
        for name, values in row.items()
    }


def _poses(world_from_view: torch.Tensor) -> Sample:
    last = torch.tensor([0.0, 0, 0, 1])
    if world_from_view.shape[1:] != (4, 4) or not torch.allclose(world_from_view[:, 3], last, atol=1e-4):
        raise Unusable("its poses are not that tool's, which have the position in m[3, :3]")
    inverse = torch.linalg.inv(world_from_view.double()).float()
    return {"world_from_view": world_from_view, "view_from_world": inverse}


def _intrinsics(fovy: torch.Tensor, height: int, width: int) -> torch.Tensor:
    matrices = torch.tensor([[0, 0, width / 2], [0, 0, height / 2], [0, 0, 1]]).repeat(len(fovy), 1, 1)
    matrices[:, 0, 0] = matrices[:, 1, 1] = (height / 2 / (fovy.double() / 2).tan()).float()
    return matrices


def annotations(sample: ChunkSample) -> Sample:
    """Boxes, people and voxels: each kind along its first axis, where the loader pads, less the chunk's padding."""
    found = {name: values.clone() for name, values in sample.tensors.items() if _is_annotation(name)}
    for name in found.keys() & _WHOLE_NUMBERS:
        found[name] = found[name].to(torch.int32)
    classes = found.get(f"{_BOXES}class_idx")
    if classes is not None and classes.ndim == 1:
        _keep(found, _BOXES, classes >= 0)
    rotations = found.get(f"{_PEOPLE}rotation")
    if rotations is not None and rotations.ndim == 4:  # (T, people, bones, 4)
        for name in found:
            if name.startswith(_PEOPLE) and found[name].shape[:2] == rotations.shape[:2]:
                found[name] = found[name].transpose(0, 1)
        _keep(found, _PEOPLE, rotations.transpose(0, 1).flatten(1).any(1))  # no real rotation is all zeros
    return found


def _keep(found: Sample, prefix: str, real: torch.Tensor) -> None:
    for name, values in found.items():
        if name.startswith(prefix) and values.shape[:1] == real.shape:
            found[name] = values[real]


def blank(name: str, values: torch.Tensor) -> torch.Tensor:
    """The annotation of a sample that has none. Writers leave a kind out of a chunk where no sample has it."""
    if name in ("ovoxel_resolution", "ovoxel_aabb") or not values.ndim:
        return torch.zeros_like(values)
    return values.new_zeros(0, *values.shape[1:])
