"""A build works a part at a time and on all cores, and nobody can tell from the cache."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import torch
from support.archives import write_parquet
from support.files import assert_same, fill, put, reasons, rows, settle
from support.functions import colour, letters
from support.layouts import SOURCES

import prebake
from prebake import _cores, _spool, encoders, sources
from prebake._problems import Kind
from prebake.builder import decode, hashing
from prebake.builder.plan import Plan
from prebake.sources import base
from prebake.sources.inputs import File
from prebake.store import memo
from prebake.store.format.parts import read_problems
from prebake.store.format.snapshot import open_snapshot
from prebake.store.storage.locate import storage_at


def in_small_parts(patch):
    patch.setattr(base, "BATCH_ITEMS", 2)
    patch.setattr(_spool, "_IN_MEMORY", 1)
    patch.setattr(memo, "_PART_ENTRIES", 3)


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are hashed."""
    names, hash_inputs = [], hashing._hash_inputs

    def noted(column, *options):
        names.extend(Path(file.path).name for file in column.inputs())
        return hash_inputs(column, *options)

    monkeypatch.setattr(hashing, "_hash_inputs", noted)
    return names


@pytest.mark.parametrize("kind", SOURCES)
def test_the_size_of_the_parts_does_not_show(src, tmp_path, monkeypatch, kind):
    source, options = SOURCES[kind](src), {"encoders": [encoders.Pixels(), letters()], "flip": True, "val": 2}
    whole = prebake.build(source, tmp_path / "whole", **options)
    in_small_parts(monkeypatch)
    assert prebake.build(source, tmp_path / "parts", **options) == whole
    assert_same(rows(tmp_path / "parts", "val"), rows(tmp_path / "whole", "val"))


def test_changes_are_told_across_parts(src, cache, monkeypatch):
    in_small_parts(monkeypatch)
    monkeypatch.setattr("prebake.store.format.parts.PART_ROWS", 4)
    paths = fill(src, 12)
    prebake.build(src, cache, encoders=[colour(), letters()])
    paths[1].unlink()
    paths[4].rename(src / "zzz.png")
    put(paths[9], 99)
    paths[10].with_suffix(".txt").write_text("another")
    report = prebake.build(src, cache, encoders=[colour(), letters()])
    assert report.removed_rows == ["001.png"]
    assert report.reasons == {"colour": {"picture changed": 1}, "text": {"caption changed": 1}}


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        ([None, None, None, 1], [None, None, None, 1]),
        ([1, 2, 3, 0.5], [1.0, 2.0, 3.0, 0.5]),
        ([1, 2, "three", "four"], [1, 2, "three", "four"]),
        ([2**60 + 1, 2, 0.5, 0.5], [2**60 + 1, 2, 0.5, 0.5]),
        ([1.5, 1.5, True, True], [1.5, 1.5, True, True]),
        ([[], [], ["a"], None], [[], [], ["a"], None]),
        ([{"a": 1}, None, {"b": "c"}, None], [{"a": 1}, None, {"b": "c"}, None]),
    ],
)
def test_metadata_gets_one_type_whichever_part_decides_it(tmp_path, monkeypatch, values, stored):
    source = sources.Dataset([{"x": torch.ones(1) * row, "extra": value} for row, value in enumerate(values)])
    whole = prebake.build(source, tmp_path / "whole")
    in_small_parts(monkeypatch)
    assert prebake.build(source, tmp_path / "parts").snapshot == whole.snapshot
    assert repr(prebake.open(tmp_path / "parts").table["extra"].to_pylist()) == repr(stored)


def test_other_processes_give_what_threads_do_and_a_small_build_starts_none(src, tmp_path, monkeypatch):
    paths = fill(src, 12, (90, 70), extension="jpg")
    paths[3].write_bytes(paths[3].read_bytes()[:900])
    put(src / "masks" / "005.png", (255, 255, 255), (90, 70))
    table = write_parquet(tmp_path / "a.parquet", {"image": [path.read_bytes() for path in paths]})
    builds = {"folder": (src, [encoders.Pixels(), encoders.Mask()]), "table": (table, encoders.Pixels())}

    def build(name, cache):
        return prebake.build(builds[name][0], tmp_path / cache, encoders=builds[name][1], size=32, flip=True)

    monkeypatch.setattr(_cores, "core_count", lambda: 2)
    with monkeypatch.context() as patch:
        patch.setattr(_cores, "ProcessPool", None)
        on_threads = {name: build(name, f"threads-{name}") for name in builds}
    monkeypatch.setattr(_cores, "_WORTH_A_PROCESS", 1e-9)
    for module, function in ((decode, "decode_picture"), (hashing, "make_record")):
        monkeypatch.setattr(module, function, None)
    monkeypatch.setattr("prebake.sources.captions.sidecars.decode_text", None)
    for name in builds:
        assert build(name, f"processes-{name}") == on_threads[name]
        assert len(on_threads[name].rejected) == 1
        assert_same(rows(tmp_path / f"processes-{name}"), rows(tmp_path / f"threads-{name}"))


def test_a_small_new_file_is_read_once_and_its_change_is_still_noticed(src, cache, monkeypatch):
    paths = fill(src, 8, (16, 16))
    settle()
    reads, read, work = [], File.read, Plan.work
    monkeypatch.setattr(File, "read", lambda file, most: reads.append(Path(file.path)) or read(file, most))
    monkeypatch.setattr(Plan, "work", lambda *given: put(paths[7], 99, (16, 16)) and work(*given))
    report = prebake.build(src, cache, encoders=colour())
    assert [reads.count(path) for path in paths] == [1] * 7 + [2]
    assert "changed during" in reasons(report.rejected, "007.png")


def test_an_interrupted_first_plan_keeps_its_hashing(src, cache, monkeypatch, hashed):
    fill(src, 8)
    settle()
    monkeypatch.setattr(base, "BATCH_ITEMS", 4)
    hash_inputs = hashing._hash_inputs

    def interrupted(column, *options):
        if len(hashed) >= 4:
            raise KeyboardInterrupt
        return hash_inputs(column, *options)

    with monkeypatch.context() as patch:
        patch.setattr(hashing, "_hash_inputs", interrupted)
        with pytest.raises(KeyboardInterrupt):
            prebake.build(src, cache, encoders=colour())
    assert prebake.build(src, cache, encoders=colour()).rows == 8
    assert sorted(hashed) == [f"{number:03}.png" for number in range(8)]


def test_a_long_first_plan_saves_its_hashing_as_it_goes(src, cache, monkeypatch, hashed):
    """As a kill would find it: nothing is written on the way out."""
    fill(src, 4)
    settle()
    monkeypatch.setattr(memo, "FLUSH_SECONDS", 0)
    with pytest.raises(prebake.InputError, match="nothing to train on"):
        prebake.build(src, cache, encoders=colour(), val=4)
    assert prebake.build(src, cache, encoders=colour()).rows == len(hashed) == 4


def test_builders_share_the_hashing(src, cache, monkeypatch):
    fill(src, 32, (16, 16))
    settle()
    names, hash_inputs, meeting = [], hashing._hash_inputs, threading.Barrier(2)
    together = hashing.hash_together

    def slowly(column, *options):
        names.extend(file.path for file in column.inputs())
        time.sleep(0.1 * len(column))  # builders wait for one another about as long as their own share took
        return hash_inputs(column, *options)

    monkeypatch.setattr(hashing, "_hash_inputs", slowly)
    monkeypatch.setitem(prebake.build.__globals__, "hash_together", lambda *given: (meeting.wait(60), together(*given)))
    with ThreadPoolExecutor(2) as pool:
        builds = [pool.submit(prebake.build, src, cache, encoders=colour(), rank=rank, world_size=2) for rank in (0, 1)]
    assert [build.result().rows for build in builds] == [32, 32]
    assert len(names) == len(set(names)) == 32


def test_a_problems_kind_does_not_depend_on_its_words(src, cache, caplog):
    fill(src, 2)
    for name in ("it is upscaled", "it has no caption"):
        put(src / f"{name}.png", 5, (64, 64), caption="a")
        put(src / f"{name}.jpg", 6, (64, 64))
    put(src / "small.png", 7, (8, 8), caption="a")
    prebake.build(src, cache, encoders=encoders.Pixels(), size=16)
    snapshot = open_snapshot(storage_at(cache))
    found = read_problems(snapshot.storage, snapshot.notes.problems)
    assert {kind: table["id"].to_pylist() for kind, table in found.items()} == {
        Kind.UPSCALED: ["small.png"],
        Kind.SHARED_CAPTION: ["it has no caption.png", "it is upscaled.png"],
    }
    assert sum("shares the caption file" in message for message in caplog.messages) == 1


def test_many_problems_of_one_kind_neither_hide_nor_misname_another(src, cache, caplog):
    for number, path in enumerate(fill(src, 60, (40, 40))):
        put(src / "masks" / path.name, (255, 255, 255), (40, 80 + number) if number < 30 else (40, 40))
    (src / "zzz.png").write_bytes(b"")
    (src / "030.txt").write_bytes(b"a bell that rings\x07 in a caption")
    (src / "031.txt").write_bytes("un café très près de la fenêtre".encode("cp1252"))
    prebake.build(src, cache, encoders=[encoders.Pixels(), encoders.Mask()], max_rejected=1)
    lines = {message.partition(":")[0]: message for message in caplog.messages if message.startswith("rejected")}
    assert list(lines) == ["rejected 000.png", "rejected zzz.png"]
    assert "and 25 more" in lines["rejected 000.png"]
    assert any("031.png" in message and "Windows-1252" in message for message in caplog.messages)


def test_a_remote_file_that_another_process_decodes_is_fetched_once(src, cache, tmp_path, monkeypatch):
    paths = fill(src, 12, (16, 16))
    for path in paths:
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    reads, read = [], File.read
    monkeypatch.setattr(File, "read", lambda file, most: reads.append(file.path) or read(file, most))
    monkeypatch.setattr(_cores, "core_count", lambda: 2)
    monkeypatch.setattr(_cores, "_WORTH_A_PROCESS", 1e-9)
    assert prebake.build(f"memory://{tmp_path.name}", cache, encoders=colour()).rows == len(reads) == 12
