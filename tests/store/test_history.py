"""However a cache came to be, it equals a fresh build; and format 1 keeps opening."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import fixture, models
from support.changes import hooked, patched_forward
from support.files import assert_same, cli, fill, put
from support.functions import letters

import prebake
from prebake import Buckets, CaptionRules, encoders, sources
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify

names = st.sampled_from(["a", "b", "c", "sub/a", "sub/d"])
RULES = [
    None,
    CaptionRules("t", keep_trigger=True),
    *(CaptionRules(variants=count, shuffle=True, tag_dropout=0.3, wildcards=True) for count in (2, 4)),
]


def seeing(captions, pictures):
    return torch.stack([torch.tensor([len(text) for text in captions]), pictures[..., 0].sum((1, 2))], 1)


class Edits(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.source, self.cache, self.built = self.root / "src", self.root / "out", None
        put(self.source / "sub" / "always.bmp", 99, (8, 8))
        put(self.root / "inputs" / "sub" / "always.bmp", 0, (8, 8))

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
        source = sources.Folder(self.source, references=self.root / "inputs" if references else None)
        options = {"encoders": [encoders.Pixels(), letters()], "flip": flip, "size": size, "max_rejected": 1}
        options |= {"caption_rules": rules, "prompts": prompts}
        if references == "seen":
            options["encoders"].append(encoders.Function("seen", seeing, ("caption", "reference_0")))
        elif references:
            options["reference_size"] = references
        report = prebake.build(source, self.cache, shard_bytes=shard_bytes, **options)
        assert report.snapshot == prebake.build(source, self.root / "fresh", **options).snapshot
        self.has_prompts = bool(prompts)
        self.built = self.read(self.root / "fresh")
        shutil.rmtree(self.root / "fresh")
        self.check()

    @precondition(lambda self: self.built)
    @rule(keep=st.sampled_from([None, 1, 2]), unfinished=st.booleans())
    def gc(self, keep, unfinished):
        collect(self.cache, keep, unfinished)
        self.check()

    def read(self, path):
        cache = prebake.open(path)
        return [
            list(cache),
            list(prebake.Loader(cache, 2, caption_dropout=0.5)),
            self.has_prompts and cache.prompts(),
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
TestModelEdits.settings = settings(max_examples=12, stateful_step_count=16)
TestEdits = Edits.TestCase
TestEdits.settings = settings(max_examples=25, stateful_step_count=25)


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
