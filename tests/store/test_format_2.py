"""The committed cache of int8 columns, under today's code, the format page's reader and the first release."""

import json
import shutil

import torch
from support import fixture_2
from support.damage import files, flip
from support.files import assert_same, cli, shards
from support.fixture import documented_reader

import prebake
from prebake.maintenance.repair import verify

COMMITTED = fixture_2.FOLDER / "cache"


def test_it_opens_whole():
    assert fixture_2.describe(COMMITTED) == json.loads((fixture_2.FOLDER / "expected.json").read_text())
    row = prebake.open(COMMITTED)[0]
    assert (row["text"].dtype, row["features"].dtype) == (torch.bfloat16, torch.float16)
    assert verify(COMMITTED).ok


def test_it_holds_what_its_models_give(src, cache):
    fixture_2.build(src, cache, "raw")
    found, exact = prebake.open(COMMITTED).to_dict(), prebake.open(cache).to_dict()
    for name in ("text", "features", "features_pooled"):
        assert_same(found[name], exact[name], rtol=0, atol=exact[name].abs().max().item() / 100)


def test_the_reader_on_the_format_page_reads_it():
    for row, ours in zip(documented_reader()(COMMITTED), prebake.open(COMMITTED), strict=True):
        ours["text"] = ours["text"][ours["text_mask"]]
        assert_same(row, {name: ours[name] for name in ("id", "text", "features", "features_pooled")})


def test_its_entries_are_reused_and_every_command_takes_it(src, cache, tmp_path):
    shutil.copytree(COMMITTED, cache)
    for command in (["info", "--stats"], ["report", "-o", tmp_path / "a.html"], ["gc"], ["verify"]):
        assert cli(command[0], cache, *command[1:]).exit_code == 0
    assert not any(fixture_2.build(src, cache).encoded.values())


_RELEASE_1_USES = """
import sys, prebake
from typer.testing import CliRunner
from prebake.cli import app

for cache in sys.argv[1:]:
    try:
        prebake.open(cache)
    except prebake.InputError as error:
        print(1, error)
    for command in (["info"], ["verify", "--repair"], ["gc"], ["gc", "--keep", "1", "--unfinished"]):
        result = CliRunner().invoke(app, [*command, cache], catch_exceptions=False)
        print(result.exit_code, *result.stderr.split())
"""


def test_release_1_refuses_it_by_name_and_leaves_it_untouched(tmp_path, release_1):
    whole, damaged = (shutil.copytree(COMMITTED, tmp_path / name) for name in ("whole", "damaged"))
    flip(shards(damaged)[0], -1)  # which a repair would remove
    before = [files(whole), files(damaged)]
    answers = release_1(_RELEASE_1_USES, whole, damaged).splitlines()
    assert len(answers) == 10
    for answer in answers:
        assert answer.startswith("1 ")
        assert "has format 2" in answer
    assert [files(whole), files(damaged)] == before
