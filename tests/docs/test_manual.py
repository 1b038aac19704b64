"""The manual's examples run, page by page, and its links lead somewhere.

A block marked `py` is a fragment. Of a shell block, the `prebake` commands run, and those that lay out files for them.
A command whose comment says `# 5 encoded` must encode that many entries.
"""

import re
import shlex
import subprocess

import pytest
import torch
from support import models
from support.files import ROOT, cli
from support.foreign import precompute
from support.functions import letters
from support.videos import film

import prebake
from examples import demo
from prebake.compat.zeroverse import BevyZeroverseDataset

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def lay_out(folder, text, saved):
    """What the page takes for granted."""
    demo.lay_out(folder / "photos")
    for name in list(demo.CAPTIONS)[4:]:
        for path in (folder / "photos").glob(f"{name.partition('.')[0]}.*"):
            path.unlink()
    for path in (folder / "photos").glob("*.png") if "edges/" in text else ():
        for kind in ("masks", "edges"):
            (folder / kind).mkdir(exist_ok=True)
            (folder / kind / path.name).write_bytes(path.read_bytes())
    if "videos/" in text:
        (folder / "videos").mkdir()
        film(folder / "videos/a.mp4", 80)
    if "prebake import" in text:
        torch.save({"lat": torch.ones(2, 4, 8, 8), "ehs": torch.ones(2, 7, 8)}, folder / "amoe.pt")
        precompute(folder / "precomputed", "0.2.0", 2)
        BevyZeroverseDataset(False, True, 2, 8, 8, 2).chunk_and_save(folder / "chunks")
    first = next((line for _, code in BLOCK.findall(text) for line in code.splitlines() if "cache/" in line), "build")
    if "build" not in first:
        prebake.build("photos", "cache", encoders=[prebake.encoders.Latents(saved / "vae"), letters()], size=32)


def run_line(line):
    if line.startswith(("echo ", "mv ")):
        subprocess.run(line, shell=True, check=True)
    elif line.startswith("prebake "):
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.exit_code == 0, (line, result.stderr)
        if promised := re.search(r"# (\d+) encoded", line):
            assert re.search(rf"\b{promised[1]} entr(y|ies) encoded", result.stdout), (line, result.stdout)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.stem
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, saved, request):
    text, scope = page.read_text("utf-8"), {}
    examples = "".join(code for _, code in BLOCK.findall(text))
    if "facebook/" in examples or "google-t5/" in examples:
        request.getfixturevalue("pretrained")
    if "coco/" in examples:
        (tmp_path / "coco").symlink_to(request.getfixturevalue("shared") / "coco")
    if "pipe," in text:
        scope["pipe"] = models.stable_diffusion()
    monkeypatch.chdir(tmp_path)
    lay_out(tmp_path, text, saved)
    for kind, code in BLOCK.findall(text):
        code = code.replace("REPO", str(saved / "sd"))
        if kind == "python":
            exec(compile(code, page.name, "exec"), scope)
        elif kind == "toml":
            (tmp_path / "prebake.toml").write_text(code)
            code = "prebake build --config prebake.toml"
        if kind != "python":
            for line in code.replace("\\\n", "").splitlines():
                run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|href="|src=")(?!https?:)([^)"]+)', page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], link
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text("utf-8")
