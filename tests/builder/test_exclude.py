"""Leaving pictures out without moving them."""

import pytest
from support.files import cli, put, reasons, rows

import prebake
from prebake import InputError, encoders

NAMES = [
    "a.png",
    "b.png",
    "drafts/a.png",
    "drafts/deep/c.png",
    "draftsman.png",
    "p [2].png",
    "p 2.png",
    "#x.png",
    "é.png",
]


@pytest.fixture
def photos(src):
    for number, name in enumerate(NAMES):
        put(src / name, number, (8, 8))
    return src


def bake(src, cache, exclude, **options):
    return prebake.build(src, cache, encoders=encoders.Pixels(), exclude=exclude, **options)


@pytest.mark.parametrize(
    ("pattern", "gone"),
    [
        ("a.png", ["a.png"]),
        ("./a.png", ["a.png"]),
        ("*a.png", ["a.png", "drafts/a.png"]),
        ("[ab].png", ["a.png", "b.png"]),
        ("drafts", ["drafts/a.png", "drafts/deep/c.png"]),
        ("drafts/", ["drafts/a.png", "drafts/deep/c.png"]),
        ("drafts\\deep", ["drafts/deep/c.png"]),
        ("*/deep", ["drafts/deep/c.png"]),
        ("p [2].png", ["p [2].png"]),
        ("p [[]2].png", ["p [2].png"]),
        ("[#]x.png", ["#x.png"]),
        ("e\u0301.png", ["é.png"]),
        ("src/drafts/a.png", ["drafts/a.png"]),
        ("{src}/b.png", ["b.png"]),
    ],
)
def test_what_a_pattern_matches(photos, cache, monkeypatch, pattern, gone):
    monkeypatch.chdir(photos.parent)
    report = bake(photos, cache, [pattern.format(src=photos)])
    assert (sorted(set(NAMES) - set(rows(cache))), report.excluded, report.warnings) == (gone, len(gone), [])


def test_it_gives_the_snapshot_of_a_source_without_them(photos, cache, tmp_path):
    (photos / "broken.png").write_bytes(b"half")
    report = bake(photos, cache, ["b*"], max_rejected=0, val=2, size=prebake.Buckets([8, 16]))
    for name in ("b.png", "broken.png"):
        (photos / name).unlink()
    assert report.snapshot == bake(photos, tmp_path / "fresh", (), val=2, size=prebake.Buckets([8, 16])).snapshot


def test_a_pattern_that_matches_nothing_or_all_is_named(photos, cache):
    assert "matches nothing" in reasons(bake(photos, cache, ["a.png", "c.png"]).warnings, "c.png")
    with pytest.raises(InputError, match="Every item"):
        bake(photos, cache, "*")
    with pytest.raises(InputError, match="list of ids or patterns"):
        bake(photos, cache, [3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_and_files_add_up(photos, cache, tmp_path, encoding):
    (tmp_path / "list.txt").write_bytes("# blurred\r\n é.png \r\n\r\ndrafts\r\n".encode(encoding))
    result = cli("build", photos, cache, "--pixels", "--exclude", "p *", "--exclude-from", tmp_path / "list.txt")
    assert "5 excluded" in result.stdout
    assert sorted(rows(cache)) == ["#x.png", "a.png", "b.png", "draftsman.png"]
