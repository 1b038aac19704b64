"""Cached against rebuilt tables, separable against dense upsampling, and glimpses a second."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from harness import interleave, rate, ratio, scratch

from prebake import geometry


def repeat(count: int, work: Callable[[], object]) -> None:
    for _ in range(count):
        work()


def tables(device: torch.device) -> None:
    calls = {
        "level_coords(64, 64)": partial(geometry.level_coords, 64, 64),
        "upsample_weights, 16 to 32": partial(geometry.upsample_weights, (16, 16), (32, 32)),
        "upsample_factors, 64 to 128": partial(geometry.upsample_factors, (64, 64), (128, 128)),
        "fovea_grid(16)": partial(geometry.fovea_grid, 16),
        "fovea_jitter(16, 4)": partial(geometry.fovea_jitter, 16, 4),
    }
    for name, call in calls.items():
        sized = {size: partial(call, device=device, cache=geometry.TensorCache(size)) for size in (8, 0)}
        seconds = interleave({str(size): partial(repeat, 500, each) for size, each in sized.items()}, 5)
        print(f"{name}: a hit takes {1e6 / rate(500, seconds['8']):.0f} us, {ratio(*seconds.values())} x a rebuild")


def upsampling(device: torch.device) -> None:
    grids, cache = ((64, 64), (128, 128)), geometry.TensorCache(8)
    tokens, dense = torch.randn(64 * 64, 64, device=device), geometry.upsample_weights(*grids, device=device)
    rivals = {
        "separable": partial(geometry.upsample_tokens, tokens, *grids, cache=cache),
        "dense": lambda: dense @ tokens,
    }
    seconds = interleave(rivals, 5)
    torch.testing.assert_close(*(each() for each in rivals.values()), atol=1e-2, rtol=0)
    between = tokens.nbytes * 2  # after the first axis
    print(f"64x64 to 128x128: tables of {cache.nbytes:,} bytes, {cache.nbytes / dense.nbytes:.3%} of the dense matrix")
    print(f"  {(cache.nbytes + between) / dense.nbytes:.2%} with the intermediate, for 64 channels")
    print(f"  {ratio(*seconds.values())} x its speed")


def glimpses(device: torch.device) -> None:
    images = torch.rand(64, 3, 224, 224, device=device)
    mu, sigma = torch.rand(64, 2, device=device, requires_grad=True), torch.full((64, 1), 0.2, device=device)
    kinds = {"warped": {}, "warped, 2x2 samples": {"subsamples": 2}, "patched": {"mode": "patched"}}
    samplers = {name: geometry.FoveatedSampler(images, 16, **options) for name, options in kinds.items()}
    rivals = {name: partial(sampler, mu.detach(), sigma) for name, sampler in samplers.items()}
    rivals["warped, with its gradient"] = lambda: samplers["warped"](mu, sigma).sum().backward()
    rivals["warped, with a new pyramid"] = lambda: geometry.FoveatedSampler(images, 16)(mu.detach(), sigma)
    for name, seconds in interleave({name: partial(repeat, 10, each) for name, each in rivals.items()}, 5).items():
        print(f"{name}: {rate(640, seconds):,.0f} glimpses a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    with scratch():
        for part in (tables, upsampling, glimpses):
            part(torch.empty(0, device=parser.parse_args().device).device)
