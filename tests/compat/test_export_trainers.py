"""Each trainer's own code reads our exports, with no encoder present. docs/exporting.md says how to run these."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from support import exports, models, pipelines
from support.exports import CASES
from support.files import ROOT, fill, noise, put, tree

import prebake
from prebake import encoders
from prebake.compat.exporters import export_cache

pytestmark = pytest.mark.filterwarnings("ignore:`FluxPosEmbed` is deprecated")  # diffusers' Chroma uses it

VARIABLES = {"musubi": "PREBAKE_MUSUBI", "sd-scripts": "PREBAKE_SD_SCRIPTS"}
# The published VAEs' scale and shift. With these, a trainer's own normalisation must give the cache's latents back.
PUBLISHED = {
    "z-image": {"scaling_factor": 0.3611, "shift_factor": 0.1159},
    "hunyuan-video-1.5": {"scaling_factor": 1.03682},
    "sd": {"scaling_factor": 0.18215},
    "sdxl": {"scaling_factor": 0.13025, "latents_mean": None, "latents_std": None},
    "sd3": {"scaling_factor": 1.5305, "shift_factor": 0.0609},
}
AWKWARD = 'it\'s "a" #1 é\\u 猫'  # a folder's name, which the trainer's own TOML parser must get back


def checkout_of(to):
    if not os.environ.get(VARIABLES[to]):
        pytest.skip(f"needs a checkout of {to}, named by {VARIABLES[to]}")
    return Path(os.environ[VARIABLES[to]]).resolve()


def export_families(to, root):
    """Each view with its report. A row that repeats twice makes a batch of two."""
    found = {}
    for name, case in CASES.items():
        if case.to == to:
            pipeline = case.make()
            pipeline.vae.register_to_config(**PUBLISHED.get(name.split()[0], {}))
            if name == "sd3":  # the trainer takes T5's width for granted
                pipeline.register_modules(text_encoder_3=models.t5(width=4096))
            view = prebake.open(exports.build(case, pipeline, root / name)).repeat([1, 2])
            found[name] = view, export_cache(view, root / name / AWKWARD, to=to)
            assert not any("other constants" in note for note in found[name][1].notes)
    return found


def read_with_trainer(to, root, exported):
    reports = {name: report for name, (_, report) in exported.items()}
    jobs = [
        {"script": report.script, "flags": report.flags, "result": str(root / f"{name}.pt")}
        for name, report in reports.items()
    ]
    (root / "jobs.json").write_text(json.dumps(jobs))
    before = [tree(report.config.parent) for report in reports.values()]
    command = [sys.executable, "-P", ROOT / "tests/support/trainers.py", to, checkout_of(to), root / "jobs.json"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    isolated = [sys.executable, "-P", ROOT / "tests/support/isolated.py", *command]
    result = subprocess.run(isolated, cwd=root, env=environment, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr[-4000:]
    assert [tree(report.config.parent) for report in reports.values()] == before
    return {name: torch.load(root / f"{name}.pt", weights_only=True) for name in reports}


def drawn(view, batches):
    """How often an epoch gave each row, which is known by its latents as the denoiser takes them."""
    counts = Counter()
    for latents in (row for batch in batches for row in batch["latents"]):
        for row in view:
            stored = row["latents"].float().flatten()
            if stored.shape == latents.flatten().shape and torch.allclose(stored, latents.flatten(), atol=1e-4):
                counts[row["id"]] += 1
    assert counts.total() == sum(len(batch["latents"]) for batch in batches)
    return counts


def test_musubi_reads_every_family(tmp_path):
    checkout_of("musubi")
    exported = export_families("musubi", tmp_path)
    # Buckets of one shape at two sizes, which its usual settings would put in one batch.
    fill(tmp_path / "photos", 2, (96, 64))
    put(tmp_path / "photos/tall.png", 5, (64, 96), "a tall photo of the big red cat")
    qwen = encoders.from_pipeline(pipelines.make("qwen"), codec="int8", dtype="bfloat16")
    for name, encoder, size in (("buckets", qwen, prebake.Buckets([64, 128])), ("9b", exports.klein_9b(), 32)):
        prebake.build(tmp_path / "photos", tmp_path / name, encoders=encoder, size=size, device="cpu")
        exported[name] = (
            prebake.open(tmp_path / name),
            export_cache(tmp_path / name, tmp_path / f"{name}-out", to="musubi"),
        )
    for _, report in exported.values():
        report.config.write_text(report.config.read_text("utf-8").replace("batch_size = 1", "batch_size = 2"), "utf-8")

    batches = read_with_trainer("musubi", tmp_path, exported)

    for name, (view, _) in exported.items():
        assert drawn(view, batches[name]) == {row["id"]: row["repeats"] for row in view.table.to_pylist()}, name
        assert max(len(batch["latents"]) for batch in batches[name]) == 2, name
        references = {len([key for key in batch if key.startswith("latents_control")]) for batch in batches[name]}
        assert max(references) == (CASES[name].references if name in CASES else 0), name


def test_sd_scripts_reads_every_family(tmp_path):
    checkout_of("sd-scripts")
    exported = export_families("sd-scripts", tmp_path)
    put(tmp_path / "photos/a.png", 0, (128, 64), "a cat")
    put(tmp_path / "photos/masks/a.png", np.where(noise(1, (128, 64))[..., 0] > 128, 255, 0).astype(np.uint8))
    sdxl = CASES["sdxl"].make()
    sdxl.vae.register_to_config(**PUBLISHED["sdxl"])
    wanted = [*encoders.from_pipeline(sdxl, dtype="float16"), encoders.Mask()]
    prebake.build(tmp_path / "photos", tmp_path / "flips", encoders=wanted, size=64, flip=True, crops=2, device="cpu")
    flips = prebake.open(tmp_path / "flips")
    often = flips.repeat(40)
    extra = {"flips": (often, export_cache(often, tmp_path / "flips-out", to="sd-scripts"))}
    # Flux's script takes buckets only in steps of 64, which the first of these has and the second has not.
    put(tmp_path / "wide/a.png", 0, (96, 64), "a cat")
    put(tmp_path / "wide/b.png", 1, (64, 96), "a dog")
    flux = encoders.from_pipeline(pipelines.make("flux"), dtype="bfloat16")
    for step in (64, 32):
        cache = tmp_path / f"step {step}"
        prebake.build(tmp_path / "wide", cache, encoders=flux, size=prebake.Buckets([128, 192], step), device="cpu")
        extra[cache.name] = prebake.open(cache), export_cache(cache, tmp_path / f"out {step}", to="sd-scripts")

    batches = read_with_trainer("sd-scripts", tmp_path, exported | extra)

    for name, (view, _) in exported.items():
        assert drawn(view, batches[name]) == {"a.png": 1, "b.png": 2}, name
        assert {caption for batch in batches[name] for caption in batch["captions"]} == {*exports.CAPTIONS.values()}
    for name in ("step 64", "step 32"):
        assert drawn(extra[name][0], batches[name]) == dict.fromkeys(extra[name][0].table["id"].to_pylist(), 1)
    # What the trainer makes of a flip is what a loader gives for the first crop's mirror image.
    columns = ["latents", "mask", "flipped", "crop_top_left", "original_size"]
    (ours,) = prebake.Loader(often, 40, columns=columns)
    assert {flipped for batch in batches["flips"] for flipped in batch["flippeds"]} == {False, True}
    for batch in batches["flips"]:
        for place, flipped in enumerate(batch["flippeds"]):
            same = (ours["latents"].float() - batch["latents"][place]).abs().amax((1, 2, 3)) < 1e-4
            match = int(same.nonzero()[0])
            assert ours["flipped"][match] == flipped
            assert torch.equal(ours["crop_top_left"][match], batch["crop_top_lefts"][place])
            assert torch.equal(ours["original_size"][match], batch["original_sizes_hw"][place])
            cells = torch.nn.functional.avg_pool2d(batch["alpha_masks"][place][None], 8)[0]
            torch.testing.assert_close(cells, ours["mask"][match].float(), atol=1e-3, rtol=0)
