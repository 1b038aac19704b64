"""The manual's examples run, page by page, and its links lead somewhere.

A block marked `py` is a fragment. Of a shell block, the `prebake` commands run, and those that lay out files for them.
A command whose comment says `# 5 encoded` must encode that many entries. The README and the guides also run their
trainers, on tiny models that lie in folders with the published models' names.
"""

import re
import shlex
import shutil
import subprocess
from importlib import import_module

import pytest
import torch
from accelerate.state import AcceleratorState
from support import checkpoints, models
from support.files import ROOT, cli, fill
from support.foreign import precompute
from support.functions import letters
from support.videos import film

import prebake
from examples import demo
from prebake.compat.zeroverse import BevyZeroverseDataset

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# What each must leave behind.
GUIDES = {
    "README": ["run/pytorch_lora_weights.safetensors"],
    "lora": ["cat.png", "run/step-000002/sample-1.png", "flux-run/checkpoint.pt", "prior-run/checkpoint.pt"],
    "your-loop": ["cache/prebake.json"],
    "exporting": ["exported/dataset.toml", "favourites/dataset.toml"],
    "pretraining": ["run/samples.png"],
}
SMALLER = {
    "--size 1024 --buckets": "--size 64",
    "--size 256": "--size 64",
    "-size 224": "-size 32",
    "--steps 1000": "--steps 2",
}


def lay_out(folder, text, saved):
    """What the page takes for granted."""
    demo.lay_out(folder / "photos")
    for name in list(demo.CAPTIONS)[4:]:
        for path in (folder / "photos").glob(f"{name.partition('.')[0]}.*"):
            path.unlink()
    if "edges/" in text:
        for kind in ("masks", "edges"):
            (folder / kind).mkdir()
            for path in (folder / "photos").glob("*.png"):
                shutil.copy(path, folder / kind)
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


def lay_out_models(folder, saved, whole):
    for name, tiny in {
        "stabilityai/sd-vae-ft-mse": "vae",
        "facebook/dinov2-small": "dinov2",
        "google-t5/t5-small": "t5",
    }.items():
        shutil.copytree(saved / tiny, folder / name)
    sdxl, flux = whole("sdxl").pipeline, whole("flux").pipeline
    sdxl.save_pretrained(folder / "stabilityai/stable-diffusion-xl-base-1.0")
    flux.save_pretrained(folder / "black-forest-labs/FLUX.1-dev")
    files = {
        "my-sdxl": checkpoints.sdxl_with_its_unet(sdxl),
        "ae": checkpoints.ldm_vae(flux.vae),
        "clip_l": checkpoints.clip(flux.text_encoder),
        "t5xxl_fp16": flux.text_encoder_2.state_dict(),
        "flux1-dev": flux.transformer.state_dict(),
    }
    for name, tensors in files.items():
        checkpoints.write(folder / f"{name}.safetensors", tensors)
    fill(folder / "other-cats", 3, captions=False)


def run_line(line, is_guide):
    if line.startswith(("echo ", "mv ")):
        subprocess.run(line, shell=True, check=True)
    elif line.startswith("python -m examples.") and is_guide:
        module, *arguments = shlex.split(line)[2:]
        import_module(module).main(arguments)
    elif line.startswith("prebake "):
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.exit_code == 0, (line, result.stderr)
        if promised := re.search(r"# (\d+) encoded", line):
            assert re.search(rf"\b{promised[1]} entr(y|ies) encoded", result.stdout), (line, result.stdout)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.stem
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, saved, request):
    text, scope = page.read_text("utf-8"), {}
    examples = "".join(code for _, code in BLOCK.findall(text))
    if is_guide := page.stem in GUIDES:
        lay_out_models(tmp_path, saved, request.getfixturevalue("whole"))
        request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
        for large, small in SMALLER.items():
            text = text.replace(large, small)
    elif "facebook/" in examples or "google-t5/" in examples:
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
        elif kind == "toml" and code.startswith("# "):  # a file with a name of its own
            (tmp_path / code.split()[1]).write_text(code)
        elif kind == "toml":
            (tmp_path / "prebake.toml").write_text(code)
            code = "prebake build --config prebake.toml"
        if kind != "python":
            for line in code.replace("\\\n", "").splitlines():
                run_line(line, is_guide)
    for result in GUIDES.get(page.stem, ()):
        assert (tmp_path / result).exists()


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
