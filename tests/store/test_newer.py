"""What this prebake does not know is a newer one's: it is refused by name, and never changed."""

import json

import pytest
import xxhash
from support.damage import bake, content, current, files, flip, forge, forge_shard, sign
from support.files import assert_same, cli, fill, put, shards
from support.functions import letters

import prebake
from prebake.maintenance.gc import collect
from prebake.maintenance.info import describe
from prebake.maintenance.repair import verify
from prebake.store.claim import claim
from prebake.store.format import codecs
from prebake.store.storage.locate import storage_at


def edit(path, **changes):
    sign(path, json.loads(path.read_text()) | changes)


def in_snapshot(change):
    def harm(cache):
        body = json.loads(current(cache).read_text())
        change(body)
        forge(cache, body)

    return harm


def in_column(**changes):
    return in_snapshot(lambda body: body["content"]["columns"][0].update(changes))


def in_shard(name, **changes):
    return lambda cache: forge_shard(shards(cache, "x")[0], lambda header: header[name].update(changes))


def add_tensor(header):
    header["value.scales"] = header.pop("value.checksums")
    header["value.data"] = header.pop("value.data")


def unknown_part(cache):
    data = b"a table of a kind that is yet to be invented"
    digest = xxhash.xxh3_128_hexdigest(data)
    (cache / "snapshots" / "parts" / f"{digest}.arrow").write_bytes(data)
    in_snapshot(lambda body: body["content"]["parts"][0].update(digest=digest))(cache)


IN_SNAPSHOTS = {
    "snapshot format": lambda cache: edit(current(cache), format=3),
    "snapshot field": lambda cache: edit(current(cache), parent="abc"),
    "notes field": in_snapshot(lambda body: body["notes"].update(command="update")),
    "content field": in_snapshot(lambda body: body["content"].update(audio=[])),
    "column field": in_column(block=32),
    "codec": in_column(codec="int3"),
    "dtype": in_column(dtype="float8_e4m3fn"),
    "role": in_column(role="audio"),
    "varies": in_column(varies="frame"),
}
UNKNOWN = IN_SNAPSHOTS | {
    "manifest format": lambda cache: edit(cache / "prebake.json", format=3),
    "manifest format as text": lambda cache: edit(cache / "prebake.json", format="2.0"),
    "manifest field": lambda cache: edit(cache / "prebake.json", branches={}),
    "record format": lambda cache: edit(cache / "prebake-build.json", format=3),
    "record field": lambda cache: edit(cache / "prebake-build.json", command=[]),
    "part": unknown_part,
    "shard format": in_shard("__metadata__", format="2"),
    "shard field": in_shard("__metadata__", codec="int8"),
    "shard dtype": in_shard("value.data", dtype="C64"),
    "shard tensor": lambda cache: forge_shard(shards(cache, "x")[0], add_tensor),
}


def assert_refused(cache):
    before = files(cache)
    for use in (
        lambda: bake(cache, range(4, 12)),
        lambda: bake(cache, range(4, 12), rank=0, world_size=2, wait=False),
        lambda: verify(cache),
        lambda: verify(cache, repair=True),
        lambda: collect(cache),
        lambda: collect(cache, keep=1),
        lambda: collect(cache, unfinished=True),
    ):
        with pytest.raises(prebake.InputError, match="Upgrade prebake"):
            use()
        assert files(cache) == before
    assert "damaged" not in cli("info", cache).output
    assert files(cache) == before


@pytest.mark.parametrize("what", UNKNOWN)
def test_nothing_changes_a_cache_with_something_unknown(cache, what):
    bake(cache, range(3))
    bake(cache, range(6))
    flip(shards(cache, "text")[0], -1)  # so that a repair would have work to do
    UNKNOWN[what](cache)
    assert_refused(cache)


@pytest.mark.parametrize("what", IN_SNAPSHOTS)
def test_an_older_snapshot_that_is_unknown_is_kept_and_the_current_one_still_opens(cache, what):
    bake(cache, range(3))
    expected, manifest = content(cache), (cache / "prebake.json").read_bytes()
    bake(cache, range(6))
    IN_SNAPSHOTS[what](cache)
    with pytest.raises(prebake.InputError, match="Upgrade prebake"):
        prebake.open(cache)
    (cache / "prebake.json").write_bytes(manifest)
    assert_refused(cache)
    assert_same(content(cache), expected)


def test_the_unknown_thing_is_named(cache):
    bake(cache, range(3))
    in_column(codec="int3")(cache)
    assert "unknown codec: int3" in cli("info", cache).stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"block": 32}, "unknown field: content.columns.0.block"),
        ({"varies": "frame"}, "unknown value: frame in content.columns.0.varies"),
        ({"views": 0}, "0 in content.columns.0.views is of the wrong type"),
        ({"shape": ["2"]}, "'2' in content.columns.0.shape.0 is of the wrong type"),
    ],
)
def test_a_field_that_is_not_understood_is_named_by_its_path(cache, changes, words):
    bake(cache, range(3))
    in_column(**changes)(cache)
    with pytest.raises(prebake.InputError, match=f"{words}.*Upgrade prebake"):
        prebake.open(cache)


def test_a_path_that_is_not_utf8_is_understood(cache):
    bake(cache, range(3))
    in_snapshot(lambda body: body["notes"]["origins"].update(x="models/\udcff"))(cache)
    edit(cache / "prebake-build.json", hints={"\udcff": "../\udcff"})
    assert verify(cache).ok


def test_the_open_dicts_take_any_key(cache):
    bake(cache, range(6))
    expected = content(cache)
    in_snapshot(lambda body: body["content"]["encoders"][0]["identity"].update(probe=[1]))(cache)
    in_snapshot(lambda body: body["content"]["recipe"].update(exclude=["a"]))(cache)
    in_shard("__metadata__", about='{"probe": [1]}')(cache)
    edit(cache / "prebake-build.json", hints={"model": {"revision": 3}})
    assert collect(cache, keep=1).shards_rewritten
    assert verify(cache).ok
    assert_same(content(cache), expected)
    assert not any(bake(cache, range(6)).encoded.values())


@pytest.mark.parametrize("digit", "02359")
@pytest.mark.parametrize("pattern", ["prebake.json", "prebake-build.json", "snapshots/*.json", "shards/x/*"])
def test_a_changed_format_number_is_damage(cache, pattern, digit):
    bake(cache, range(3))
    expected, (path,) = content(cache), cache.glob(pattern)
    data = path.read_bytes()
    at = data.index(b"1", data.index(b'"format"'))
    path.write_bytes(data[:at] + digit.encode() + data[at + 1 :])
    assert [name for name, _ in verify(cache).damaged] == [path.relative_to(cache).as_posix()]
    verify(cache, repair=True)
    assert not any(bake(cache, range(3)).encoded.values())
    assert verify(cache).ok
    assert_same(content(cache), expected)


def format_of(path):
    return json.loads(path.read_text())["format"]


@pytest.fixture
def later(monkeypatch):
    """Builds as if text columns needed format 2."""

    def build(cache, values):
        with monkeypatch.context() as patch:
            patch.setitem(codecs.ROLES, "text", 2)
            return bake(cache, values)

    return build


def test_a_cache_is_format_1_until_a_snapshot_needs_more_and_then_stays_so(cache, later):
    documents = [cache / "prebake.json", cache / "prebake-build.json"]
    bake(cache, range(3))
    assert [format_of(path) for path in (*documents, current(cache))] == [1, 1, 1]
    later(cache, range(4))
    assert [format_of(path) for path in (*documents, current(cache))] == [2, 2, 2]
    bake(cache, range(5))
    assert [format_of(path) for path in (*documents, current(cache))] == [2, 2, 1]
    assert describe(cache)["format"] == 2
    for mend in (lambda: verify(cache, repair=True), lambda: bake(cache, range(5))):
        for path in documents:
            path.write_bytes(b"")
        mend()
        assert [format_of(path) for path in documents] == [2, 2]


_RELEASE_1_USES = """
import sys, torch, prebake
from prebake.inspection.collect import collect
from prebake.inspection.repair import verify

source = prebake.sources.Tensors({"x": torch.arange(3)})
for cache in sys.argv[1:]:
    for use in (lambda: prebake.build(source, cache), lambda: verify(cache, True), lambda: collect(cache, 1, True)):
        try:
            use()
            print("done")
        except prebake.InputError as error:
            print("refused" if "has format 2" in str(error) else error)
"""


def test_release_1_takes_format_1_and_leaves_format_2_untouched(tmp_path, later, release_1):
    plain, *newer = (tmp_path / name for name in ("plain", "new", "beside", "uncommitted", "lost"))
    new, beside, uncommitted, lost = newer
    for cache in (plain, *newer):
        bake(cache, range(3))
    manifest = (plain / "prebake.json").read_bytes()
    for cache in newer:
        later(cache, range(5))
    bake(beside, range(7))
    (uncommitted / "prebake.json").write_bytes(manifest)  # as a kill just before the commit leaves it
    (lost / "prebake.json").unlink()
    flip(shards(new)[0], -1)
    before = [files(cache) for cache in newer]
    assert release_1(_RELEASE_1_USES, plain, *newer).splitlines() == ["done"] * 3 + ["refused"] * 12
    assert [files(cache) for cache in newer] == before


def test_release_1_refuses_what_it_would_misread_of_references_triggers_and_prompts(tmp_path, src, release_1):
    fill(src, 2)
    source = prebake.sources.Folder(src, references=put(tmp_path / "inputs" / "000.png", 9).parent)
    wanted = [prebake.encoders.Pixels(), letters()]
    prebake.build(source, tmp_path / "lacking", encoders=wanted)
    prebake.build(src, tmp_path / "prompts", encoders=wanted, prompts=["a dog"])
    prebake.build(
        src, tmp_path / "trigger", encoders=wanted, caption_rules=prebake.CaptionRules("x", keep_trigger=True)
    )
    put(tmp_path / "inputs" / "001.png", 8)
    options = {"size": prebake.Buckets([32, 64]), "caption_rules": prebake.CaptionRules("x")}
    prebake.build(source, tmp_path / "plain", encoders=wanted, **options)
    code = "import sys, prebake; print(*prebake.open(sys.argv[1])[1]['reference_0_pixels'].shape)"
    assert release_1(code, tmp_path / "plain").split() == ["3", "64", "64"]
    newer = [tmp_path / name for name in ("lacking", "prompts", "trigger")]
    assert release_1(_RELEASE_1_USES, *newer).splitlines() == ["refused"] * 9


def test_a_build_can_claim_a_newer_format_before_its_first_shard(cache, monkeypatch):
    bake(cache, range(3))
    with monkeypatch.context() as patch:
        patch.setattr(codecs, "NEWEST", 3)
        claim(storage_at(cache), {}, {}, needs=3)
        claim(storage_at(cache), {}, {})
    assert_refused(cache)
