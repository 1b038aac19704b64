"""Sources and caches behind hf://, and a copy's way to the hub and back."""

import socket

import fsspec
import huggingface_hub
import pytest
from huggingface_hub import constants
from support.damage import bake, content
from support.files import assert_same, fill, noise, planes, put, rows
from support.hub_data import REPO, URL, hub_of

import prebake
from prebake import encoders
from prebake.maintenance.repair import verify
from prebake.store.storage.objects import Objects


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/.gitattributes").write_text("*.safetensors filter=lfs diff=lfs merge=lfs -text\n")
    with hub_of(tmp_path / "hub") as server:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))

        def connect(address, *arguments, real=socket.create_connection, **options):
            if address != server.server_address:
                pytest.fail(f"{address} is not the stand-in")
            return real(address, *arguments, **options)

        monkeypatch.setattr(socket, "create_connection", connect)
        huggingface_hub.close_session()  # with any connection that an earlier test left open
        yield server


def test_a_rebuild_downloads_only_what_changed(hub, cache):
    fill(hub.root / "photos", 3, (8, 8), "bmp")

    def build():
        hub.requests.clear()
        return prebake.build(f"{URL}/photos", cache, encoders=encoders.Pixels()).encoded["pixels"]

    assert (build(), build(), hub.downloads()) == (3, 0, [])
    put(hub.root / "photos/001.bmp", 50, (8, 8))  # of the same size in bytes
    put(hub.root / "photos/new.bmp", 51, (8, 8))
    assert (build(), set(hub.downloads())) == (2, {"photos/001.bmp", "photos/new.bmp"})
    assert_same(rows(cache)["001.bmp"]["pixels"], planes(noise(50, (8, 8))))


def test_what_the_client_remembers_of_a_folder_never_shows(hub):
    (hub.root / "a.txt").write_text("one")
    files = Objects(URL)
    before = files.listing()["a.txt"]
    assert (files.stat("a.txt"), files.read("a.txt", 0, 99)) == (before, b"one")
    (hub.root / "b.txt").write_text("new")
    assert files.read("b.txt") == b"new"
    (hub.root / "a.txt").write_text("longer")
    assert files.stat("a.txt").version not in (None, before.version)
    assert files.read("a.txt", 0, 99) == b"longer"
    assert len(Objects(f"{URL}/*.txt").matches()) == 2
    (hub.root / "b.txt").unlink()
    assert len(Objects(f"{URL}/*.txt").matches()) == 1


def test_a_refusal_is_not_asked_again(hub):
    hub.refuses = True
    with pytest.raises(prebake.PrebakeError, match="403"):
        prebake.open(URL)
    assert len(hub.requests) == 1


def test_a_copy_goes_to_the_hub_and_back(hub, cache, tmp_path):
    bake(cache, range(6))
    api = huggingface_hub.HfApi(hub.url, token=False)
    for number, chosen in enumerate([slice(4), slice(2, 6)]):
        view, folder = prebake.open(cache).select(chosen), tmp_path / f"copy{number}"
        prebake.copy(view, folder)
        api.upload_folder(repo_id=REPO, repo_type="dataset", folder_path=folder)
        assert_same(next(iter(prebake.Loader(prebake.open(URL), 4, shuffle=False)))["x"], view.to_dict()["x"])
    hub.requests.clear()
    list(prebake.Loader(prebake.open(URL), 4))
    assert not [name for name in hub.downloads() if not name.endswith(".json")]
    api.snapshot_download(REPO, repo_type="dataset", local_dir=tmp_path / "back")
    assert (tmp_path / "back/.cache/huggingface").is_dir()
    assert verify(tmp_path / "back").ok
    assert_same(content(tmp_path / "back"), view.to_dict())
    assert_same(prebake.copy(URL, tmp_path / "compact").to_dict(), view.to_dict())


def test_a_copy_straight_to_the_hub(hub, cache):
    bake(cache, range(3))
    prebake.copy(cache, URL)
    assert_same(content(hub.root), content(cache))
