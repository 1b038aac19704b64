"""However a cache came to be, it equals a fresh build; and format 1 keeps opening."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import fixture, models
from support.changes import hooked, patched_forward
from support.files import assert_same, cli, fill, put
from support.functions import letters
from support.windows import STRIDE
from torch import nn

import prebake
from prebake import Buckets, CaptionRules, encoders, sources
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify
from prebake.maintenance.rollback import rollback

names = st.sampled_from(["a", "b", "c", "sub/a", "sub/d"])
RULES = [
    None,
    CaptionRules("t", keep_trigger=True),
    *(CaptionRules(variants=count, shuffle=True, tag_dropout=0.3, wildcards=True) for count in (2, 4)),
]
UPDATES = {
    "add": st.sampled_from([None, "edges", "echo", "both"]),
    "drop": st.sampled_from([None, "both", "echo"]),
    "codec": st.sampled_from([None, "int8", "raw"]),
    "exclude": st.sampled_from([None, "a.bmp", "sub/d*"]),
    "prompts": st.sampled_from([None, ("x",)]),
}


def seeing(captions, pictures):
    return torch.stack([torch.tensor([len(text) for text in captions]), pictures[..., 0].sum((1, 2))], 1)


def made(columns):
    """The encoders of these names, with these codecs. The last three are made from stored columns."""
    makers = {
        "pixels": lambda codec: encoders.Pixels(),
        "text": lambda codec: letters(),
        "seen": lambda codec: encoders.Function("seen", seeing, ("caption", "reference_0")),
        "edges": lambda codec: encoders.Module("edges", nn.MaxPool2d(2), "pixels", pixel_range=(0, 1), codec=codec),
        "echo": lambda codec: encoders.Module("echo", nn.ReLU(), "text"),
        "both": lambda codec: encoders.Function(
            "both", lambda edges, text: edges[:, 0, 0, :2] + text[:, -1], ("edges", "text")
        ),
    }
    return [makers[name](codec) for name, codec in columns.items()]


class Asked(NamedTuple):
    has_references: bool
    columns: dict
    options: dict


class Edits(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.source, self.cache, self.built = self.root / "src", self.root / "out", None
        self.made_from, self.read_from = {}, {}
        put(self.source / "sub" / "always.bmp", 99, (8, 8))
        put(self.root / "inputs" / "sub" / "always.bmp", 0, (8, 8))
        put(self.source / "a.bmp", 0, (8, 8))

    def teardown(self):
        shutil.rmtree(self.root)

    @rule(name=names, seed=st.integers(0, 4))
    def add_or_edit_a_picture(self, name, seed):
        put(self.source / f"{name}.bmp", seed, (8, 8))

    @rule(name=names, text=st.sampled_from(["", "x", "y", "x\nyz", "x, {y|z}, w", "{x"]))
    def edit_a_caption(self, name, text):
        (self.source / f"{name}.txt").write_text(text)

    @rule(name=names, to=names | st.none(), suffix=st.sampled_from([".bmp", ".txt"]))
    def rename_or_delete(self, name, to, suffix):
        if (path := self.source / f"{name}{suffix}").exists():
            path.replace(self.source / f"{to}{suffix}") if to else path.unlink()

    @rule(name=names, number=st.integers(0, 1), seed=st.integers(0, 2) | st.none(), width=st.sampled_from([8, 16]))
    def add_edit_or_delete_a_reference(self, name, number, seed, width):
        path = self.root / "inputs" / f"{name}_{number}.bmp"
        path.unlink(missing_ok=True) if seed is None else put(path, seed, (width, 8))

    @rule(
        flip=st.booleans(),
        shard_bytes=st.sampled_from([1, 1000]),
        size=st.sampled_from([None, Buckets(8), Buckets([8, 16]), Buckets([8, 16], upscale=False)]),
        references=st.sampled_from([None, "auto", "target", "seen"]),
        rules=st.sampled_from(RULES),
        prompts=st.sampled_from([(), ("x", "new")]),
    )
    def build(self, flip, shard_bytes, size, references, rules, prompts):
        options = {"flip": flip, "size": size, "max_rejected": 1, "caption_rules": rules, "prompts": prompts}
        columns = {"pixels": "raw", "text": "raw"}
        if references == "seen":
            columns["seen"] = "raw"
        elif references:
            options["reference_size"] = references
        asked = Asked(bool(references), columns, options)
        report = prebake.build(
            self.source_of(asked), self.cache, encoders=made(columns), shard_bytes=shard_bytes, **options
        )
        self.expect(report, asked, self.copy_of_the_files())

    @precondition(lambda self: self.built)
    @rule(flip=st.sampled_from([None, True, False]), **UPDATES)
    def update_with_the_source(self, **changes):
        self.update(has_source=True, **changes)

    @precondition(lambda self: self.built)
    @rule(**UPDATES)
    def update_without_the_source(self, **changes):
        self.update(has_source=False, flip=None, **changes)

    def update(self, has_source, add, drop, codec, exclude, prompts, flip):
        """Without the source, it must equal a build of the files as they were."""
        last, files = self.made_from[prebake.open(self.cache).snapshot]
        columns = dict(last.columns)
        for name in ("edges", "both") if add == "both" else filter(None, [add]):
            columns.setdefault(name, "raw")
        dropped = [drop] if drop and columns.pop(drop, None) and drop in last.columns else []
        if codec and "edges" in columns:
            columns["edges"] = codec

        changes = {"prompts": prompts, "flip": flip, "exclude": exclude}
        changes = {name: value for name, value in changes.items() if value is not None}
        options = last.options | changes
        if exclude:
            options["exclude"] = [*last.options.get("exclude", ()), exclude]
        asked = last._replace(columns=columns, options=options)
        # With no source, what is made from the pictures is not even given.
        given = made({name: own for name, own in columns.items() if has_source or name not in ("pixels", "seen")})
        source = None if has_source else False
        report = prebake.update(self.cache, source=source, encoders=given, drop=dropped, **changes)
        self.expect(report, asked, self.copy_of_the_files() if has_source else files)

    @precondition(lambda self: self.built)
    @rule(data=st.data())
    def roll_back(self, data):
        kept = [id for id in self.made_from if (self.cache / f"snapshots/{id}.json").exists()]
        rollback(self.cache, id := data.draw(st.sampled_from(kept)))
        self.built = self.read_from[id]
        self.check()

    @precondition(lambda self: self.built)
    @rule(without=st.sampled_from([None, "a.bmp", "b.bmp"]))
    def copy(self, without):
        whole = prebake.open(self.cache)
        asked, files = self.made_from[whole.snapshot]
        view = whole.select([id.partition("@")[0] != without for id in whole.table["id"].to_pylist()])
        copied = prebake.copy(view, self.root / "copy")
        exclude = [*asked.options.get("exclude", ()), *filter(None, [without])]
        self.fresh(asked._replace(options=asked.options | {"exclude": exclude}), files)
        assert_same(*(self.stored(self.root / name) for name in ("copy", "fresh")))
        assert len(view) < len(whole) or copied.snapshot == whole.snapshot
        assert len(prebake.mix([whole, copied])) == len(whole) + len(view)
        assert (verify(self.root / "copy").ok, prebake.update(self.root / "copy").rows) == (True, len(view))
        for name in ("copy", "fresh"):
            shutil.rmtree(self.root / name)

    def source_of(self, asked, root=None):
        root = root or self.root
        return sources.Folder(root / "src", references=root / "inputs" if asked.has_references else None)

    def copy_of_the_files(self):
        folder = Path(tempfile.mkdtemp(dir=self.root))
        for name in ("src", "inputs"):
            shutil.copytree(self.root / name, folder / name)
        return folder

    def fresh(self, asked, files):
        source = self.source_of(asked, files)
        return prebake.build(source, self.root / "fresh", encoders=made(asked.columns), **asked.options)

    def expect(self, report, asked, files):
        """A snapshot's own rows keep the columns of references that only excluded rows had, and so another id."""
        fresh = self.fresh(asked, files)
        self.built = self.read(self.root / "fresh")
        if report.snapshot != fresh.snapshot:
            assert asked.has_references
            assert "exclude" in asked.options
            assert_same(self.stored(self.cache), self.stored(self.root / "fresh"))
            self.built = self.read(self.cache)
        shutil.rmtree(self.root / "fresh")
        self.made_from[report.snapshot], self.read_from[report.snapshot] = (asked, files), self.built
        self.check()

    def stored(self, path):
        """Each row, without padding, which a subset may have where a build of it has none."""
        found = []
        for row in prebake.open(path):
            masks = {name.removesuffix("_mask"): row.pop(name) for name in list(row) if name.endswith("_mask")}
            found.append({name: value[masks[name]] if name in masks else value for name, value in row.items()})
        return found

    @precondition(lambda self: self.built)
    @rule(keep=st.sampled_from([None, 1, 2]), unfinished=st.booleans())
    def gc(self, keep, unfinished):
        collect(self.cache, keep, unfinished)
        self.check()

    def read(self, path):
        cache = prebake.open(path)
        dropped = {"both": 0} if "both" in cache.columns else None  # it has no entry for the empty caption
        return [
            list(cache),
            list(prebake.Loader(cache, 2, caption_dropout=0.5, dropout_values=dropped)),
            cache._content.prompts and cache.prompts(),
        ]

    def check(self):
        assert_same(self.read(self.cache), self.built)
        verdict = verify(self.cache)
        assert (verdict.ok, verdict.older) == (True, {})


CHANGES = {
    "none": lambda model: model,
    "hook": hooked,
    "forward": patched_forward,
    "weights": lambda model: models.seeded(lambda: type(model)(model.config), 5),
}


class ModelEdits(RuleBasedStateMachine):
    """A model that changed outside its weights has other keys than in a new cache, so values are compared."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.cache, self.snapshots = self.root / "out", {}
        self.models = {"text": models.bert(), "features": models.vision("vit")}

    def teardown(self):
        shutil.rmtree(self.root)

    @rule(name=st.sampled_from(["text", "features"]), change=st.sampled_from(sorted(CHANGES)))
    def change_a_model(self, name, change):
        self.models[name] = CHANGES[change](models.bert() if name == "text" else models.vision("vit"))

    @rule(items=st.sets(st.integers(0, 5), min_size=1, max_size=5), size=st.sampled_from([16, 24]))
    def build(self, items, size):
        for folder in ("src", "fresh"):
            shutil.rmtree(self.root / folder, ignore_errors=True)
        for number in items:
            put(self.root / "src" / f"{number}.bmp", number, (24, 24), f"photo {number}")
        text = encoders.Text(self.models["text"], models.word_tokenizer())
        options = {"encoders": [text, encoders.Features(self.models["features"])], "size": size}
        report = prebake.build(self.root / "src", self.cache, **options)
        prebake.build(self.root / "src", self.root / "fresh", **options)
        self.snapshots[report.snapshot] = prebake.open(self.root / "fresh").to_dict()
        again = prebake.build(self.root / "src", self.cache, **options)
        assert (again.snapshot, sum(again.encoded.values())) == (report.snapshot, 0)

    @precondition(lambda self: self.snapshots)
    @rule(keep=st.sampled_from([None, 1, 2]))
    def gc(self, keep):
        self.snapshots = {id: self.snapshots[id] for id in collect(self.cache, keep).snapshots_kept}

    @invariant()
    def every_snapshot_has_what_its_models_gave(self):
        for id, expected in self.snapshots.items():
            assert_same(prebake.open(self.cache, snapshot=id).to_dict(), expected, atol=5e-3, rtol=5e-3)


TestModelEdits = ModelEdits.TestCase
TestModelEdits.settings = settings(max_examples=12 // STRIDE, stateful_step_count=16)
TestEdits = Edits.TestCase
TestEdits.settings = settings(max_examples=25 // STRIDE, stateful_step_count=25)


class TestFormat1:
    """tests/fixtures/format-1 is never made again."""

    def test_it_opens_whole(self):
        expected = json.loads((fixture.FOLDER / "expected.json").read_text())
        assert fixture.describe(fixture.FOLDER / "cache") == expected
        assert prebake.open(fixture.FOLDER / "cache")[0]["text"].dtype == torch.bfloat16
        assert verify(fixture.FOLDER / "cache").ok

    def test_its_entries_are_reused_and_every_command_takes_it(self, src, cache, tmp_path):
        shutil.copytree(fixture.FOLDER / "cache", cache)
        for command in (["info"], ["report", "-o", tmp_path / "a.html"], ["gc"], ["verify"]):
            assert cli(command[0], cache, *command[1:]).exit_code == 0
        assert not any(fixture.build(src, cache).encoded.values())


_BUILD = """
import sys, transformers, prebake
from prebake import encoders

def build(source, cache, saved):
    wanted = [
        encoders.from_pipeline(f"{saved}/sd"),
        encoders.Text(transformers.T5EncoderModel.from_pretrained(f"{saved}/t5"), name="t5"),
        encoders.Features(f"{saved}/dinov2"),
        encoders.Function("peak", lambda image: image.amax((2, 3))),
    ]
    return prebake.build(source, cache, encoders=wanted, size=32, flip=True)
"""


def test_what_the_first_release_encoded_with_models_is_not_encoded_again(src, cache, saved, release_1):
    fill(src, 3)
    snapshot = release_1(_BUILD + "print(build(*sys.argv[1:]).snapshot)", src, cache, saved).strip()
    exec(_BUILD, scope := {})
    report = scope["build"](src, cache, saved)
    assert (report.snapshot, sum(report.encoded.values()), report.warnings) == (snapshot, 0, [])
