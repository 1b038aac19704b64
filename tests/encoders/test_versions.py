"""A family that needs a newer diffusers says which."""

import json
import re
import sys
from types import SimpleNamespace

import diffusers
import pytest
from packaging.version import Version
from support.files import ROOT, put

import prebake
from prebake import InputError, encoders
from prebake.encoders.models.requirements import FIRST_DIFFUSERS
from prebake.encoders.pipelines.families import FAMILIES


@pytest.fixture
def old_diffusers(monkeypatch):
    """A release with none of the classes."""
    monkeypatch.setitem(sys.modules, "diffusers", SimpleNamespace(__version__="0.37.0", utils=diffusers.utils))


def test_a_family_names_the_release_before_any_weights_are_read(src, cache, tmp_path, old_diffusers):
    put(src / "a.png", 0, caption="a cat")
    index = {
        "_class_name": "Krea2Pipeline",
        "vae": ["diffusers", "AutoencoderKLQwenImage"],
        "text_encoder": ["transformers", "Qwen3VLModel"],
    }
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(InputError) as caught:
        prebake.build(src, cache, encoders=encoders.from_pipeline(tmp_path)[1])
    assert str(caught.value) == (
        "The family krea2 needs diffusers 0.39 or later, and diffusers 0.37.0 has no Krea2Pipeline. "
        'Run: pip install "diffusers>=0.39"'
    )


def test_the_installed_diffusers_has_just_the_classes_that_it_should():
    for name in {family.class_name for family in FAMILIES}:
        is_expected = Version(diffusers.__version__) >= Version(FIRST_DIFFUSERS.get(name, "0"))
        assert (name in dir(diffusers)) == is_expected, name


def test_the_manual_gives_each_familys_release():
    rows = re.findall(r"^\| (`.*`) \| diffusers ([\d.]+) \|$", (ROOT / "docs/families.md").read_text(), re.MULTILINE)
    stated = {name.strip("`"): release for names, release in rows for name in names.split(", ")}
    newer = [family for family in FAMILIES if family.class_name in FIRST_DIFFUSERS]
    assert stated == {family.name: FIRST_DIFFUSERS[family.class_name] for family in newer}
