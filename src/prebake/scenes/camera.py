"""A pinhole camera that looks down its -Z, with +Y up and row 0 at the top."""

import math
from dataclasses import dataclass

import numpy as np

from prebake.scenes.chance import apply, unit
from prebake.store.tensor import Array


@dataclass(frozen=True)
class Camera:
    position: Array
    rotation: Array  # its columns are the camera's axes
    fovy: float
    width: int
    height: int

    @classmethod
    def aimed(cls, position: Array, target: Array, fovy: float, width: int, height: int) -> "Camera":
        back = unit(position - target)
        right = unit(np.array([back[2], 0, -back[0]])) if abs(back[1]) < 1 - 1e-9 else np.array([1.0, 0, 0])
        return cls(position, np.column_stack([right, np.cross(back, right), back]), fovy, width, height)

    @property
    def focal(self) -> float:
        return self.height / 2 / math.tan(self.fovy / 2)

    def directions(self, columns: Array, rows: Array) -> Array:
        """World (3, rows x columns) through these image coordinates. Their length makes a distance planar."""
        x = (columns - self.width / 2) / self.focal
        y = (self.height / 2 - rows) / self.focal
        right, up, back = self.rotation.T[:, :, None]
        across = (right * x - back).astype(np.float32)
        down = (up * y).astype(np.float32)
        grid: Array = (across[:, None, :] + down[:, :, None]).reshape(3, -1)
        return grid

    def covered(self, solids: list[Array]) -> Array:
        """A mask of the pixels that may see any of these (3, N) sets of vertices."""
        mask = np.zeros((self.height, self.width), bool)
        for points in solids:
            x, y, z = apply(self.rotation.T, points - self.position.astype(np.float32)[:, None])
            if z.max() < -1e-3:
                columns = self.width / 2 - self.focal * x / z
                rows = self.height / 2 + self.focal * y / z
                mask[_span(rows), _span(columns)] = True
            elif z.min() < 0:
                mask[:] = True
        return mask.ravel()

    def matrices(self) -> dict[str, Array]:
        pose, inverse = np.eye(4), np.eye(4)
        pose[:3, :3] = self.rotation
        pose[:3, 3] = self.position
        inverse[:3, :3] = self.rotation.T
        inverse[:3, 3] = -(self.rotation.T * self.position).sum(1)
        intrinsics = [[self.focal, 0, self.width / 2], [0, self.focal, self.height / 2], [0, 0, 1]]
        named = {"world_from_view": pose, "view_from_world": inverse, "fovy": self.fovy, "intrinsics": intrinsics}
        return {name: np.array(value, np.float32) for name, value in named.items()}


def _span(coordinates: Array) -> slice:
    """The pixels that they reach, and one more to either side."""
    return slice(max(int(coordinates.min()) - 1, 0), max(int(coordinates.max()) + 2, 0))
