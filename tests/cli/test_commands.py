import json
import subprocess
import sys

import pytest
import typer
from support.files import cli, fill, put, python, rows
from support.windows import not_on_windows
from typer.testing import CliRunner

import prebake
from prebake import _progress as progress
from prebake.cli.config import read_config
from prebake.cli.declare import Option, Target, arguments_for, parse_settings, takes
from prebake.cli.options import BUILD_OPTIONS


def test_the_main_job(src, cache, saved, tmp_path):
    fill(src, 6)
    fill(tmp_path / "masks", 6, captions=False)
    flags = ["--model", saved / "sd", "--masks", tmp_path / "masks", "--flip", "--val", 2]
    result = cli("build", src, cache, *flags)
    assert result.exit_code == 0
    assert "size: 32x32, the model's own" in result.stderr
    assert "12 to encode (new), about" in result.stderr
    assert "6 rows (4 train, 2 val), 31 entries encoded" in result.stdout
    assert {"latents", "latents_std", "text", "mask"} <= set(prebake.open(cache).columns)
    (src / "000.txt").write_text("a dog")
    report = json.loads(cli("build", src, cache, *flags, "--json").stdout)
    assert (report["rows"], report["encoded"]) == (6, {"latents": 0, "text": 1, "mask": 0})
    shown = cli("info", cache).stdout
    assert "(z - 0) * 0.7" in shown
    assert report["snapshot"][:12] in shown
    described = json.loads(cli("info", cache, "--json").stdout)
    assert (described["splits"]["val"], len(described["snapshots"])) == (2, 2)


def test_a_dry_run_says_so(src, cache):
    fill(src, 2)
    assert "2 entries to encode (about 24.6 kB)" in cli("build", src, cache, "--pixels", "--dry-run").stdout
    assert not cache.exists()


def test_a_config_is_read_beside_itself_and_flags_win(src, tmp_path, saved):
    fill(src, 2)
    config = tmp_path / "prebake.toml"
    table = f"[[encoders]]\ntype = 'features'\nmodel = '{saved / 'dinov2'}'\nname = 'dino'\nsize = 16"
    config.write_text(f"source = 'src'\ncache = 'out'\nsize = 32\npixels = true\n{table}", encoding="utf-8-sig")
    assert cli("build", "--config", config, "--size", "48x24").exit_code == 0
    row = rows(tmp_path / "out")["000.png"]
    assert (row["pixels"].shape, row["dino"].shape) == ((3, 24, 48), (4, 16))


def test_a_guess_at_a_configs_encoding_is_named(src, tmp_path):
    put(src / "a.png", 0)
    text = "source = 'src'\ncache = 'out'\npixels = true\ndefault_caption = 'un café'"
    (tmp_path / "a.toml").write_text(text, encoding="cp1252")
    result = cli("build", "--config", tmp_path / "a.toml")
    assert "a.toml: the text is not UTF-8 and was read as Windows-1252" in result.stderr
    assert prebake.open(tmp_path / "out")[0]["caption"] == "un café"


def test_one_declaration_makes_the_flag_the_config_key_and_the_argument(tmp_path):
    options = [Option("more_files", list[str], "Read these too.", "F", to=Target.SOURCE, parse=sorted, path="always")]
    app, given = typer.Typer(), []
    app.command("run")(takes(*options)(given.append))
    assert "Read these too." in CliRunner().invoke(app, ["--help"]).stdout
    CliRunner().invoke(app, [])
    CliRunner().invoke(app, ["--more-files", "b", "--more-files", "a"])
    (tmp_path / "a.toml").write_text("more-files = ['d', 'c']")
    given.append(read_config(tmp_path / "a.toml", options))
    assert [arguments_for(Target.SOURCE, options, parse_settings(options, settings)) for settings in given] == [
        {},
        {"more_files": ["a", "b"]},
        {"more_files": [str(tmp_path / "c"), str(tmp_path / "d")]},
    ]


def test_a_switch_wins_over_the_argument_that_it_sets_only_when_it_is_on():
    for strict, share in ((True, 0), (False, 0.5)):
        settings = {"strict": strict, "max_rejected": 0.5}
        assert arguments_for(Target.RECIPE, BUILD_OPTIONS, settings) == {"max_rejected": share}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sise = 3", "Did you mean size?"),
        ("flip = 'yes'", "flip must be bool"),
        ('source = "C:\\Users"', "single quotes"),
        ("crops = true", "crops must be int"),
        ("val = '2'", "val must be int or float"),
        ("encoders = ['pixels']", "encoders must be [[encoders]] tables"),
        ("dry_run = true", "there is no setting 'dry_run'"),
        ("size = 3", "Give SOURCE and CACHE"),
    ],
)
def test_a_wrong_config_is_a_wrong_call(tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text)
    result = cli("build", "--config", tmp_path / "a.toml")
    assert result.exit_code == 2
    assert words in result.stderr


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--pixels", "--size", "big"], 2, "WIDTHxHEIGHT"),
        (["--pixels", "--val", "lots"], 2, "--val takes"),
        (["--pixels", "--precision", "fp8"], 2, "precision must be"),
        (["--pixels", "--nonsense"], 2, "No such option"),
        (["--pixels", "--strict"], 1, "bad.png: the file is empty"),
        (["--vae", "./nowhere"], 1, "does not exist"),
        ([], 1, "Nothing to encode"),
    ],
)
def test_failures_have_a_status_and_a_message(src, cache, flags, status, words):
    fill(src, 5)
    (src / "bad.png").touch()
    result = cli("build", src, cache, *flags)
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr


def test_an_error_on_a_decoding_thread_exits_1_and_commits_nothing(src, cache, monkeypatch):
    fill(src, 5)

    def broken(*_):
        raise MemoryError

    monkeypatch.setattr("prebake.builder.decode.decode_picture", broken)
    result = cli("build", src, cache, "--pixels")
    assert result.exit_code == 1
    assert "000.png" in result.stderr
    assert "has not finished" in cli("info", cache).stderr


def test_progress_has_a_rate_and_the_time_left(src, cache, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_EVERY", 0)
    fill(src, 4)
    lines = cli("build", src, cache, "--pixels", "--batch-size", 2).stderr.splitlines()
    assert any(line.startswith("pixels: 2 of 4, ") and "a second" in line and "left" in line for line in lines)


@not_on_windows("Windows allows no such name")
def test_a_files_name_cannot_drive_the_terminal(src, cache):
    fill(src, 5)
    (src / "\x1b[2J[red]x.png").touch()
    put(src / "\udcff.png", 9)
    result = cli("build", src, cache, "--pixels")
    assert "\\x1b[2J[red]x.png" in result.stderr
    assert "\x1b" not in result.output
    assert len(prebake.open(cache)) == 6


def test_help_and_info_import_no_torch(src, cache):
    fill(src, 1)
    cli("build", src, cache, "--pixels")
    for arguments in (["--help"], ["build", "--help"], ["info", cache]):
        command = [sys.executable, "-X", "importtime", "-m", "prebake", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "typer" in result.stderr
        assert "torch" not in result.stderr
        assert "chardet" not in result.stderr
        assert "jinja2" not in result.stderr


def test_reading_imports_no_models_and_no_decoders(src, cache):
    fill(src, 1)
    cli("build", src, cache, "--pixels")
    code = "import prebake, sys; list(prebake.Loader(prebake.open(sys.argv[1]), 1)); print(*sys.modules)"
    assert not {"diffusers", "transformers", "PIL", "prebake.sources"} & set(python(code, cache).split())
