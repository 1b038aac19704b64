import functools
import gc
import importlib
import os
import shutil
import signal
import subprocess
import tarfile

import pytest
import torch
from hypothesis import settings
from support import first_release, models
from support.files import ROOT, SHARED

from prebake.builder.executors.processes import Processes
from prebake.store.storage import disk_cache

RELEASE_1 = "3457282"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

# A shell's background job, and all that it starts, would ignore the tests' Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all of torch and the model libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """support/faults.py checks that a file is synced before it is named, and other processes really sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(autouse=True)
def local_copies(tmp_path_factory, monkeypatch):
    """Kept out of the user's own folder."""
    monkeypatch.setattr(disk_cache, "default_folder", lambda: tmp_path_factory.getbasetemp() / "copies")


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache-out"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def one_process(monkeypatch):
    """Where a second worker would show nothing more, since each takes seconds to import torch."""
    monkeypatch.setattr("prebake.builder.executors.Processes", lambda devices: Processes(devices[:1]))
    return {"workers": 2, "device": "cpu"}


@pytest.fixture
def benchmarks(monkeypatch):
    """Imports a module of benchmarks/, where each finds its neighbours as a script does."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real files in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder of tiny models of the real classes, with seeded random weights. Tests must not change it."""
    root = tmp_path_factory.mktemp("models")
    models.save_all(root)
    return root


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """Gives a family's tiny pipeline, with its folder and a cache of two rows. Tests must not change them."""
    from support import whole_pipelines

    return functools.cache(lambda family: whole_pipelines.build(family, tmp_path_factory.mktemp("whole")))


@pytest.fixture(scope="session")
def pretrained():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("facebook/dinov2-small", "config.json")
    except Exception as error:
        pytest.skip(f"needs the model hub: {error}")


@pytest.fixture(scope="session")
def release_1(tmp_path_factory):
    """Runs Python code against the first release's own source, and returns what it prints."""
    root = tmp_path_factory.mktemp("release")
    command = ["git", "-C", ROOT, "archive", "-o", root / "release.tar", RELEASE_1, "src"]
    if not shutil.which("git") or subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(root / "release.tar") as archive:
        archive.extractall(root, filter="data")
    with first_release.running(root / "src") as run:
        yield run
