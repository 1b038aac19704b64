import pytest
import torch
from hypothesis import settings
from support import models
from support.files import SHARED

from prebake.store import mirror

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def local_copies(tmp_path_factory, monkeypatch):
    """Kept out of the user's own folder."""
    monkeypatch.setattr(mirror, "default_folder", lambda: tmp_path_factory.getbasetemp() / "copies")


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache-out"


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
def pretrained():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("facebook/dinov2-small", "config.json")
    except Exception as error:
        pytest.skip(f"needs the model hub: {error}")
