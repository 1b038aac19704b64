"""What an update works out about encoders before it builds: what they read, and which model made the entries."""

import ntpath
import shutil
from types import SimpleNamespace

import pytest
from support import checkpoints, models, pipelines
from support.files import fill, tree
from support.functions import colour, letters

import prebake
from prebake import InputError, encoders
from prebake.encoders.models import finding, loading
from prebake.maintenance.updates import source
from prebake.maintenance.updates.encoders import with_stored_options
from prebake.store.format.request import Call


def copy_of(src, tmp_path, encoder):
    """A copy remembers no path, so its model must be named again."""
    fill(src, 1, (32, 32))
    prebake.build(src, tmp_path / "original", encoders=encoder)
    prebake.copy(tmp_path / "original", tmp_path / "copy")
    return tmp_path / "copy"


@pytest.mark.parametrize(
    "text",
    [
        lambda: encoders.from_pipeline(pipelines.flux())[1:],
        lambda: [letters(), encoders.Function("sum", lambda text: text.sum(1), inputs=("text",))],
    ],
    ids=["a pipeline's", "derived"],
)
def test_flip_goes_with_the_pictures_when_only_text_comes_in_their_place(src, cache, tmp_path, text):
    fill(src, 1, (8, 8))
    prebake.build(src, cache, encoders=colour(), flip=True)
    updated = prebake.update(cache, encoders=text(), drop="colour")
    assert updated.snapshot == prebake.build(src, tmp_path / "fresh", encoders=text()).snapshot


def test_flip_stays_for_a_new_encoder_of_pictures(src, cache):
    fill(src, 1, (8, 8))
    prebake.build(src, cache, encoders=colour(), flip=True)
    assert prebake.update(cache, encoders=encoders.Pixels(), drop="colour").encoded == {"pixels": 2}


def test_a_path_with_a_full_stop_is_named_whole(src, cache, saved, tmp_path):
    model = shutil.copytree(saved / "t5", tmp_path / "vol. 2" / "t5")
    fill(src, 1, (8, 8))
    prebake.build(src, cache, encoders=encoders.Text(model))
    shutil.rmtree(model)
    (src / "000.txt").write_text("a dog")
    with pytest.raises(InputError) as refusal:
        prebake.update(cache)
    assert f"{model} is not there. Give the model" in str(refusal.value)


def test_a_model_that_is_not_found_gets_only_the_updates_own_advice(src, saved, tmp_path):
    copy = copy_of(src, tmp_path, encoders.Text(saved / "t5"))
    (src / "000.txt").write_text("a dog")
    with pytest.raises(InputError, match=r"its model is not at hand\. Give the model"):
        prebake.update(copy, source=src)


def test_a_model_that_is_named_again_is_read_once(src, saved, tmp_path, monkeypatch):
    copy = copy_of(src, tmp_path, encoders.Text(saved / "t5", max_length=4))
    snapshot, before = prebake.open(copy)._snapshot, tree(copy)
    with_stored_options(snapshot, encoders.Text(saved / "t5"), writes=False)
    assert tree(copy) == before

    hashed, file_digest = [], loading._file_digest
    monkeypatch.setattr(loading, "_file_digest", lambda path: hashed.append(path.name) or file_digest(path))
    found = with_stored_options(snapshot, encoders.Text(saved / "t5"), writes=True)
    assert prebake.update(copy, encoders=found).encoded == {"text": 0}
    assert hashed.count("model.safetensors") == 1


def test_separate_files_are_not_looked_for_on_the_hub(src, saved, tmp_path, monkeypatch):
    file = checkpoints.write(tmp_path / "vae.safetensors", checkpoints.ldm_vae(models.stable_diffusion().vae))
    copy = copy_of(src, tmp_path, encoders.from_files("sd", vae=file, config=saved / "sd", posterior="mean"))
    monkeypatch.setattr(finding.Reading, "current", lambda _, name, revision: pytest.fail(f"it asked for {name}"))
    (named,) = encoders.from_files("sd", vae=file, config=saved / "sd")
    assert with_stored_options(prebake.open(copy)._snapshot, named).name == "latents"


def test_masks_on_another_drive_stay_where_they_are_when_the_source_moves(tmp_path, monkeypatch):
    drives = SimpleNamespace(relpath=lambda path, start: ntpath.relpath(r"D:\masks", r"C:\photos"))
    monkeypatch.setattr(source, "os", SimpleNamespace(path=drives))
    call = Call("folder", {"images": tmp_path / "photos"})
    assert source.followed(tmp_path / "masks", call, tmp_path / "moved") == tmp_path / "masks"
