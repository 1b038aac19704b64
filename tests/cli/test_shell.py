import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import typer.core
from support.files import put

import prebake
from prebake import _shell
from prebake.cli import main

WINDOWS_SPELLINGS = {
    "C:/photos": "C:/photos",
    "C:\\photos": '"C:\\photos"',
    "my photos\\": '"my photos\\\\"',
    "R&D": '"R&D"',
    "512,768": '"512,768"',
    "it's": '"it\'s"',
    'a "b & c"': '"a ""b & c"""',
    'a\\"b': '"a\\\\""b"',
    "": '""',
}


def test_this_system_s_shell_gives_back_the_words_of_a_shown_command():
    words = [*WINDOWS_SPELLINGS, "drafts/*", "(a|b)", "caf\xe9"]
    script = "import json, sys; print(json.dumps(sys.argv[1:]))"
    line = _shell.command_line([sys.executable, "-S", "-c", script, *words])
    assert json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout) == words


def test_a_command_for_windows_has_double_quotes(monkeypatch):
    monkeypatch.setattr(_shell, "sys", SimpleNamespace(platform="win32"))
    assert _shell.command_line(WINDOWS_SPELLINGS) == " ".join(WINDOWS_SPELLINGS.values())


def test_a_pattern_reaches_the_build_as_it_was_typed_on_windows(tmp_path, monkeypatch):
    for number, name in enumerate(("kept.png", "draft1.png", "draft2.png")):
        put(tmp_path / "photos" / name, number, (16, 16))
    monkeypatch.chdir(tmp_path / "photos")
    monkeypatch.setattr(sys, "argv", ["prebake", "build", ".", "../cache", "--pixels", "--exclude", "draft*"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which typer replaces
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0
    assert prebake.open(tmp_path / "cache").table["id"].to_pylist() == ["kept.png"]
