"""`batch_size` as a function of the bucket."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from prebake.errors import whole_number
from prebake.store.format.schema import Bucket, reference_count


@dataclass(frozen=True)
class BucketShape:
    """What that function is given. Without pictures the sides are 0, and a still has one frame."""

    width: int
    height: int
    frames: int
    references: int
    shapes: Mapping[str, tuple[int, ...]]  # of one row, by column. Ragged columns are left out

    @property
    def pixels(self) -> int:
        return self.width * self.height * self.frames

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.frames}" if self.pixels else str(dict(self.shapes))


BatchSize: TypeAlias = int | Callable[[BucketShape], int]


def sizes_by_bucket(function: Callable[[BucketShape], int], buckets: Sequence[Bucket]) -> list[int]:
    shapes = map(_shape_of, buckets)
    return [whole_number(f"The batch size of the bucket {shape}", function(shape)) for shape in shapes]


def _shape_of(bucket: Bucket) -> BucketShape:
    height, width = bucket.size or (0, 0)
    return BucketShape(
        width=width,
        height=height,
        frames=bucket.frames or 1,
        references=reference_count(bucket.shapes),
        shapes={name: tuple(shape) for name, shape in bucket.present_shapes().items()},
    )
