"""The CIFAR-10 pipeline, with flips and dequantisation, against per-sample PIL behind two workers.

The pictures are noise, written in the published binary layout.
"""

from collections import deque

import numpy as np
import torch
from harness import interleave, rate, ratio, scratch, timed
from PIL import Image

from prebake.compat.cifar import build_cifar10_loader


class PerSample(torch.utils.data.Dataset):
    """What torchvision's CIFAR10 does under RandomHorizontalFlip, PILToTensor and uniform noise."""

    def __init__(self, records: np.ndarray) -> None:
        self.labels = records[:, 0].tolist()
        self.pictures = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        picture = Image.fromarray(self.pictures[index])
        if torch.rand(1) < 0.5:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous()
        return (pixels + torch.rand(pixels.shape)) / 256, self.labels[index]


if __name__ == "__main__":
    with scratch() as work:
        records = np.random.default_rng(0).integers(0, 256, (60_000, 3073), np.uint8)
        records[:, 0] %= 10
        names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
        for name, part in zip(names, np.split(records, 6), strict=True):
            (work / f"{name}.bin").write_bytes(part.tobytes())
        (work / "batches.meta.txt").write_text("\n".join("abcdefghij"))

        def make() -> object:
            return build_cifar10_loader(256, dequantization="uniform", root=work, download=False)

        print(f"set-up: {timed(make):.1f} s the first time, {timed(make):.1f} s afterwards")
        ours = make()
        theirs = torch.utils.data.DataLoader(
            PerSample(records[:50_000]), 256, True, num_workers=2, drop_last=True, persistent_workers=True
        )
        seconds = interleave({"prebake": lambda: deque(ours, 0), "PIL": lambda: deque(theirs, 0)}, 5)
        print(", ".join(f"{name} {rate(len(ours) * 256, each):,.0f} a second" for name, each in seconds.items()))
        print(f"{ratio(seconds['prebake'], seconds['PIL'])} times as fast")
