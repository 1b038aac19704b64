"""Pictures to build from, and ways to look at what was built."""

import io
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from typer.testing import CliRunner

import prebake
from prebake.cli import app

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared" / "data"


def noise(seed, size=(64, 64)):
    return np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)


def put(path, content, size=(64, 64), caption=None, **options):
    """Save a picture: an array, a PIL image, a flat colour (a tuple) or seeded noise (a number)."""
    if isinstance(content, int):
        content = noise(content, size)
    if isinstance(content, tuple):
        content = Image.new("RGB", size, content)
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def file_bytes(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def fill(folder, count, size=(64, 64), extension="png", captions=True):
    return [
        put(folder / f"{number:03}.{extension}", number, size, f"photo {number}" if captions else None)
        for number in range(count)
    ]


def settle():
    """Let files grow old enough for the memo to trust their times."""
    time.sleep(0.12)


def planes(array):
    return torch.from_numpy(np.array(array)).permute(2, 0, 1)


def rows(cache, split=None):
    return {row["id"]: row for row in prebake.open(cache, split)}


def assert_same(first, second, **tolerance):
    """Two rows, batches or lists of them hold the same values."""
    if isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, **tolerance or {"rtol": 0, "atol": 0})
    elif isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key], **tolerance)
    elif isinstance(first, list):
        assert len(first) == len(second)
        for pair in zip(first, second, strict=True):
            assert_same(*pair, **tolerance)
    else:
        assert first == second


def shards(cache, encoder="*"):
    return sorted(Path(cache).glob(f"shards/{encoder}/*.safetensors"))


def tree(folder):
    """Every file's bytes and time, to show that nothing was touched. An old filelock does touch its lock."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    times = {path: path.stat().st_mtime_ns for path in files if path.name != "prebake.lock"}
    return {path.relative_to(folder).as_posix(): (path.read_bytes(), times.get(path)) for path in files}


def reasons(pairs, id):
    return " | ".join(reason for name, reason in pairs if name == id)


def cli(*arguments):
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)


def importing_from(folder):
    """This environment, with `folder` first on Python's path."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
