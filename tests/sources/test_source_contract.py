"""What holds for every source."""

from fnmatch import fnmatchcase

import pytest
from support.archives import png, write_tar
from support.files import assert_same, noise, planes, rows
from support.layouts import CAPTIONS, IN_MEMORY, LAYOUTS, members

import prebake
from prebake import encoders


@pytest.mark.parametrize("kind", LAYOUTS)
def test_found_is_cached_plus_rejected_and_a_rebuild_does_nothing(src, cache, kind):
    source = LAYOUTS[kind](src)
    report = prebake.build(source, cache, encoders=encoders.Pixels())
    cached = rows(cache)
    assert (len(cached), len(report.rejected)) == ((48, 0) if kind == "cifar" else (6, 1))
    assert report.found == report.rows + len(report.rejected) == len(cached.keys() | dict(report.rejected).keys())
    if kind != "cifar":
        for number, row in enumerate(cached.values()):
            assert row["caption"] == CAPTIONS[number]
            assert_same(row["pixels"], planes(noise(number, (16, 16))))
    again = prebake.build(source, cache, encoders=encoders.Pixels())
    assert (again.snapshot, again.rejected, again.warnings) == (report.snapshot, report.rejected, report.warnings)
    assert not any(again.encoded.values())


STRAYS = ["notes.pdf", "orphan.txt", "extra.png", "more/notes.json", "more/deep.png", "_controls/0.depth.png"]


def is_named(name, ids):
    """By its own id, as the key of a sample that has nothing else, within a folder, or by a pattern."""
    spellings = [name, name.partition(".")[0]] if name in STRAYS else [name]
    for id in ids:
        whole = any(id == spelling or id.endswith(f"/{spelling}") for spelling in spellings)
        folder = id.rstrip("/").rpartition("/")[2]
        if whole or name.startswith(f"{folder}/") or (id.startswith("*.") and fnmatchcase(name, id)):
            return True
    return False


@pytest.mark.parametrize("kind", [kind for kind in LAYOUTS if kind not in (*IN_MEMORY, "parquet")])
def test_every_file_is_used_or_named(src, cache, kind):
    source = LAYOUTS[kind](src)
    contents = {name: png(9) if name.endswith("png") else b"stray" for name in STRAYS}
    if kind in ("tar", "tgz"):
        write_tar(source, [*members(), ("0.npy", "?"), ("0.caption", "second"), *contents.items()])
        contents |= {"0.npy": b"", "0.caption": b""}
    else:
        home = src / "img" if (src / "img").is_dir() else src
        for name, content in contents.items():
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).write_bytes(content)
    report = prebake.build(source, cache, encoders=encoders.Pixels(), max_rejected=1)
    ids = [*rows(cache), *dict(report.rejected), *dict(report.warnings)]
    assert [name for name in contents if not is_named(name, ids)] == []
