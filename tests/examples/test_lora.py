"""The LoRA example, from a cache to what a stock pipeline generates with its result."""

import copy
import json
import math
import shutil

import diffusers
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from PIL import Image
from safetensors.torch import load_file
from support import checkpoints, whole_pipelines
from support.files import ROOT, assert_same, cli, fill, put
from support.ranks import run_ranks
from support.whole_pipelines import MAKERS, denoiser_of, smooth

import prebake
from examples.lora import data, samples, train
from examples.lora.data import Data
from examples.lora.model import LORA_FILE, Model
from examples.lora.objective import Objective, row_losses
from prebake import InputError, encoders, sources

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:__array__ implementation")
QUICK = ["--rank", 4, "--rate", 1e-2, "--batch-size", 16, "--sample-steps", 0]


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def arguments(root, run, *flags):
    return [str(each) for each in (root / "cache", run, "--model", root / "model", *QUICK, *flags)]


def learn(root, run, *flags):
    """The validation losses, and the LoRA. It leaves out `main`, whose garbage collection takes longer than a run."""
    trainer = train.Trainer(train.parse(arguments(root, run, *flags)), Accelerator(cpu=True))
    return trainer.train(), load_file(run / LORA_FILE)


@pytest.fixture(scope="module")
def varied(whole, tmp_path_factory):
    """SDXL, with buckets, flips, two captions a row, masks, regularisation pictures, held-out rows and a prompt."""
    root, built = tmp_path_factory.mktemp("varied"), whole("sdxl")
    lines = []
    for number in range(12):
        size, name = [(64, 64), (96, 48)][number % 2], f"{number}.png"
        put(root / "photos" / name, smooth(number, size))
        put(root / "masks" / name, np.triu(np.full(size[::-1], 255, np.uint8)))
        lines.append(json.dumps({"file_name": name, "text": [f"photo {number}", "a cat"], "is_reg": number >= 6}))
    (root / "photos/metadata.jsonl").write_text("\n".join(lines))
    chosen = [*encoders.from_pipeline(built.pipeline), encoders.Mask()]
    source = sources.Folder(root / "photos", masks=root / "masks")
    prebake.build(source, root / "cache", encoders=chosen, size=prebake.Buckets(32, 8), flip=True, val=3, prompts=["a"])
    shutil.copytree(built.root / "model", root / "model")
    return root


@pytest.mark.parametrize("family", MAKERS)
def test_each_family_learns_resumes_and_changes_what_its_pipeline_generates(family, whole, tmp_path, monkeypatch):
    built, flags = whole(family), ["--gradient-checkpointing"]
    (first, last), weights = learn(built.root, tmp_path / "whole", "--steps", 4, *flags)
    assert last < first
    assert all(weight.any() for weight in weights.values())

    monkeypatch.setattr(data, "_LEAST_CHECKED", 1)
    learn(built.root, tmp_path / "resumed", "--steps", 1, *flags)
    assert_same(learn(built.root, tmp_path / "resumed", "--steps", 4, *flags)[1], weights)

    pipeline = copy.deepcopy(built.pipeline)
    before = built.generate(monkeypatch, pipeline)
    pipeline.load_lora_weights(tmp_path / "whole")
    loaded = [weight for name, weight in denoiser_of(pipeline).named_parameters() if "lora" in name]
    assert sum(weight.abs().sum() for weight in loaded).item() == pytest.approx(
        sum(weight.abs().sum() for weight in weights.values()).item()
    )
    assert not built.generate(monkeypatch, pipeline).allclose(before, atol=1e-4)


# One pair of processes trains them all, since starting takes longer than training.
_TRAIN_EACH = """
import json, sys
from accelerate import Accelerator
from examples.lora import data, train

data._LEAST_CHECKED = 1
accelerator = Accelerator(cpu=True)
*others, last = json.loads(sys.argv[1])
for flags in others:
    train.Trainer(train.parse(flags), accelerator).train()
train.main(last)
"""


def test_two_processes_learn_what_one_does(whole, varied, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(data, "_LEAST_CHECKED", 1)
    roots = {family: whole(family).root for family in MAKERS} | {"varied": varied}
    flags = ["--steps", 1, "--rate", 1e-3, "--accumulate", 2]
    runs = [arguments(root, tmp_path / name / "two", *flags, "--batch-size", 1) for name, root in roots.items()]
    runs[-1] += ["--sample-steps", "1"]
    run_ranks("-c", _TRAIN_EACH, json.dumps(runs))
    for name, root in roots.items():
        _, alone = learn(root, tmp_path / name / "one", *flags, "--batch-size", 2)
        assert distance(load_file(tmp_path / name / "two" / LORA_FILE), alone) < 0.02, name


def distance(first, second):
    """Of the second halves, which start at zero. Adam magnifies the rounding of gradients that are nearly zero."""
    first, second = (torch.cat([own[name].flatten() for name in second if "lora_B" in name]) for own in (first, second))
    return (first - second).norm() / second.norm()


def test_a_run_resumes_across_epochs_and_a_rebuild_and_every_option_counts(varied, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(data, "_LEAST_CHECKED", 1)
    root = shutil.copytree(varied, tmp_path / "project")
    flags = ["--steps", 5, "--batch-size", 2, "--accumulate", 2, "--caption-dropout", 0.3, "--every", 100]
    _, whole = learn(root, tmp_path / "whole", *flags)
    for option in ("--background", "--prior-weight", "--caption-dropout"):
        assert distance(learn(root, tmp_path / option, *flags, option, 0.9)[1], whole) > 0.02, option

    learn(root, tmp_path / "resumed", *flags, "--steps", 3)
    prebake.update(root / "cache", exclude=["0.png"])
    assert_same(learn(root, tmp_path / "resumed", *flags)[1], whole)
    assert "has changed. This run keeps the rows" in capsys.readouterr().out
    (tmp_path / "resumed" / LORA_FILE).unlink()
    assert_same(learn(root, tmp_path / "resumed", *flags)[1], whole)
    with pytest.raises(InputError, match="was trained with --rank 4"):
        learn(root, tmp_path / "resumed", *flags, "--rank", 8)
    checkpoints.stirred(diffusers.UNet2DConditionModel.from_pretrained(root / "model/unet")).save_pretrained(
        root / "model/unet"
    )
    with pytest.raises(InputError, match="was trained on another denoiser"):
        learn(root, tmp_path / "resumed", *flags)
    assert cli("gc", root / "cache", "--keep", 1).exit_code == 0
    with pytest.raises(InputError, match=r"on rows that .* no longer has"):
        learn(root, tmp_path / "resumed", *flags)


def test_a_step_has_the_mean_gradient_of_its_batches(whole, tmp_path, monkeypatch):
    flags = arguments(whole("flux").root, tmp_path, "--steps", 1, "--batch-size", 1, "--accumulate", 2)
    trainer, gradients = train.Trainer(train.parse(flags), Accelerator(cpu=True)), []
    weights = list(trainer.weights.values())
    expected = torch.autograd.grad(sum(trainer.losses(batch) for batch in trainer.loader) / 2, weights)
    trainer.loader.set_epoch(0)
    monkeypatch.setattr(trainer.optimizer, "step", lambda: gradients.extend(weight.grad for weight in weights))
    trainer.train()
    assert_same(gradients, list(expected), atol=1e-7, rtol=1e-4)


def test_stills_are_left_out_where_the_first_frame_is_given(whole, tmp_path):
    root = shutil.copytree(whole("wan 5b i2v").root, tmp_path / "project")
    put(root / "src/still.png", 0, whole_pipelines.SIZE, "a cat")
    chosen = encoders.from_pipeline(whole("wan 5b i2v").pipeline, dtype="fp32", precision="fp32")
    prebake.update(root / "cache", encoders=chosen)
    rows = Data(root / "cache", None)
    assert (len(rows.cache), rows.subject.table["id"].to_pylist()) == (3, ["0.mp4", "1.mp4"])
    prebake.update(root / "cache", encoders=chosen, exclude=["*.mp4"])
    with pytest.raises(InputError, match=r"no training rows.* Stills left out"):
        Data(root / "cache", None)


def test_comfyuis_qwen_edit_2511_is_known_by_its_mark(whole, tmp_path):
    built = whole("qwen-image-edit-plus")
    weights = checkpoints.under("model.diffusion_model.", built.pipeline.transformer.state_dict())
    for mark in ({}, {"__index_timestep_zero__": torch.empty(0)}):
        file = checkpoints.write(tmp_path / f"{len(mark)}.safetensors", weights, mark)
        denoiser = Model(str(file), str(built.root / "model"), None).denoiser(torch.float32)
        assert denoiser.zero_cond_t == bool(mark)
        assert_same(dict(denoiser.state_dict()), dict(built.pipeline.transformer.state_dict()))


def test_regularisation_pictures_get_half_the_draws_and_no_part_in_validation(varied):
    rows = Data(varied / "cache", None)
    assert len(rows.subject) != len(rows.prior)
    batches = list(rows.training(3))
    is_reg = torch.cat([batch["is_reg"] for batch in batches])
    assert is_reg.sum() == (~is_reg).sum() == len(rows.subject)
    assert is_reg.equal(torch.cat([batch["source"] == 1 for batch in batches]))
    weights = torch.cat([data.row_weights(batch, 0.25) for batch in batches])
    assert len({len(batch["id"]) for batch in batches}) > 1
    assert weights.equal(torch.where(is_reg, 0.25, 1.0))
    checked = {id for batch in rows.validation(4) for id in batch["id"]}
    assert checked == {row["id"] for row in prebake.open(varied / "cache", "val") if not row["is_reg"]}


@pytest.mark.parametrize(
    ("header", "marks"),
    [("is_reg", "no,Yes,"), ("Is Reg", "FALSE,true,false"), ("IS_REG", "0,1,")],
)
def test_is_reg_is_read_as_people_type_it(header, marks, src, cache):
    def build(marks):
        lines = [f"{path.name},a cat,{mark}" for path, mark in zip(fill(src, 3, captions=False), marks, strict=True)]
        (src / "metadata.csv").write_text("\n".join([f"file_name,words,{header}", *lines]))
        prebake.build(src, cache, encoders=encoders.Pixels(), size=8)
        return Data(cache, None)

    rows = build(marks.split(","))
    assert rows.prior.table["id"].to_pylist() == ["001.png"]
    assert rows.subject.table["caption"].to_pylist() == ["a cat"] * 2
    with pytest.raises(InputError, match="a row has 'maybe'"):
        build(["no", "maybe", "yes"])


def test_the_masked_loss_has_its_worked_values():
    errors, masks = torch.tensor([[1.0, 2], [3, 4]]).expand(2, 3, 2, 2), torch.zeros(2, 4, 4)
    masks[0, :2, 2:] = 1
    batch, zeros = {"mask": masks, "latents": errors}, torch.zeros(2, 3, 2, 2)
    assert row_losses(errors, zeros, batch, 0).tolist() == [4, 7.5]
    assert row_losses(errors, zeros, batch, 0.5).tolist() == pytest.approx([(4 + 26 / 2) / 2.5, 7.5])
    clips = torch.stack([100 * errors, errors], dim=2)
    with_first_frame = batch | {"latents": clips, "condition": clips[:, :, :1]}
    assert row_losses(clips, 0 * clips, with_first_frame, 0).tolist() == [4, 7.5]


def drawn(levels, size=(1024, 1024)):
    clean, noise = torch.randn(2, len(levels), 4, 2, 2, generator=torch.Generator().manual_seed(0))
    return {"latents": clean, "noise": noise, "level": levels, "target_size": torch.tensor([size])}


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
def test_noise_and_v_are_those_of_diffusers(kind):
    options = {"beta_schedule": "scaled_linear", "prediction_type": kind, "rescale_betas_zero_snr": kind != "epsilon"}
    batch, theirs = drawn(torch.tensor([0, 0.4005, 0.9995])), diffusers.DDPMScheduler(**options)
    noisy, timesteps, target = Objective(diffusers.EulerDiscreteScheduler(**options)).noised(batch)
    given = batch["latents"], batch["noise"], torch.tensor([0, 400, 999])
    wanted = batch["noise"] if kind == "epsilon" else theirs.get_velocity(*given)
    assert_same([noisy, timesteps, target], [theirs.add_noise(*given), given[2], wanted], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "size", "mu"),
    [
        ({"shift": 3.0}, (512, 512), None),
        ({"shift": 3.0, "use_dynamic_shifting": True}, (1024, 1024), 1.15),
        ({"use_dynamic_shifting": True}, (256, 256), 0.5),
        ({"use_dynamic_shifting": True, "time_shift_type": "linear"}, (1024, 1024), 1.15),
    ],
)
def test_flow_is_shifted_as_its_scheduler_shifts(options, size, mu):
    normal, scheduler = torch.tensor([1.5, 0, -1]), diffusers.FlowMatchEulerDiscreteScheduler(**options)
    batch = drawn(torch.special.ndtr(normal), size)
    noisy, timesteps, target = Objective(scheduler).noised(batch)
    scheduler.set_timesteps(sigmas=normal.sigmoid().tolist(), mu=mu)
    theirs = scheduler.scale_noise(batch["latents"], scheduler.timesteps, batch["noise"])
    assert_same([noisy, timesteps], [theirs, scheduler.timesteps], atol=1e-4, rtol=1e-5)
    assert_same(noisy - timesteps.view(-1, 1, 1, 1) / 1000 * target, batch["latents"], atol=1e-5, rtol=0)


def test_each_of_wans_experts_trains_on_its_own_noise(whole, tmp_path):
    built = whole("wan")
    root = shutil.copytree(built.root, tmp_path / "project")
    with pytest.raises(InputError, match="no other takes it"):
        learn(root, tmp_path / "run", "--expert", "low")
    index = json.loads((root / "model/model_index.json").read_text())
    index |= {"boundary_ratio": 0.875, "transformer_2": index["transformer"]}
    (root / "model/model_index.json").write_text(json.dumps(index))
    (root / "model/transformer").rename(root / "model/transformer_2")
    with pytest.raises(InputError, match="needs --expert"):
        learn(root, tmp_path / "run")
    _, weights = learn(root, tmp_path / "run", "--expert", "low", "--steps", 1)
    assert {name.partition(".")[0] for name in weights} == {"transformer"}
    for expert, span in (("low", [0, 875]), ("high", [875, 1000])):
        model = Model(str(root / "model"), None, expert)
        timesteps = Objective(model.scheduler(), model.span).noised(drawn(torch.tensor([0, 1.0])))[1]
        assert timesteps.tolist() == pytest.approx(span, abs=0.01)
    assert Objective(model.scheduler()).noised(drawn(torch.tensor([0.5])))[1].item() == pytest.approx(750)


@pytest.mark.parametrize("family", ["sd v", "sdxl", "flux", "flux2", "wan"])
def test_samples_are_what_the_pipeline_generates(family, whole, monkeypatch):
    built = whole(family)
    ((row, negative),) = samples.subjects(Data(built.root / "cache", None))
    noise = torch.randn(row["latents"].shape, generator=torch.Generator().manual_seed(0))
    objective = Objective(built.pipeline.scheduler)
    ours = samples.generate(denoiser_of(built.pipeline), objective, row, negative, noise, 3, 2.5)
    theirs = built.generate(monkeypatch, num_inference_steps=3, guidance_scale=2.5)
    if family == "flux":
        ours = built.pipeline._pack_latents(ours, *ours.shape)
    if family == "flux2":
        ours = built.pipeline._pack_latents(ours)
    assert_same(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("family", "frames"), [("flux2", 1), ("qwen-image", 1), ("wan", 5)])
def test_each_checkpoint_has_its_lora_and_samples(family, frames, whole, tmp_path):
    learn(whole(family).root, tmp_path, "--steps", 1, "--sample-steps", 2, "--rate", 0.1)
    pictures = []
    for step in ("step-000000", "step-000001"):
        with Image.open(tmp_path / step / "sample-1.png") as picture:
            assert (picture.size, picture.n_frames) == (whole_pipelines.SIZE, frames)
            pictures.append(picture.tobytes())
    assert pictures[0] != pictures[1]
    assert (tmp_path / "step-000001" / LORA_FILE).read_bytes() == (tmp_path / LORA_FILE).read_bytes()


def test_an_edit_model_draws_its_held_out_rows(whole, tmp_path):
    root = shutil.copytree(whole("qwen-image-edit").root, tmp_path / "project")
    prebake.update(root / "cache", val=1)
    ((row, negative),) = samples.subjects(Data(root / "cache", None))
    assert row["id"] == prebake.open(root / "cache", "val").table["id"].to_pylist()
    assert negative["caption"] == [""]
    learn(root, tmp_path / "run", "--steps", 1, "--sample-steps", 1)
    assert (tmp_path / "run/step-000001/sample-1.png").exists()


def test_only_the_denoiser_is_loaded_and_it_may_be_one_file(whole, tmp_path):
    root = shutil.copytree(whole("sdxl").root, tmp_path / "project")
    _, expected = learn(root, tmp_path / "folder", "--steps", 1)
    weights = checkpoints.sdxl_with_its_unet(whole("sdxl").pipeline)
    for path in root.glob("model/*/*.safetensors"):
        path.unlink()
    file = checkpoints.write(tmp_path / "mine.safetensors", weights)
    flags = ["--steps", 1, "--model", file, "--model-config", root / "model"]
    assert_same(learn(root, tmp_path / "file", *flags)[1], expected)

    checkpoints.write(file, weights, {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)})
    scheduler = Model(str(file), str(root / "model"), None).scheduler()
    assert (Objective(scheduler).kind, scheduler.alphas_cumprod[-1]) == ("v_prediction", pytest.approx(0, abs=1e-7))
    checkpoints.write(file, checkpoints.without(weights, "middle_block.1.proj_in"))
    with pytest.raises(InputError, match="is not the denoiser of"):
        learn(root, tmp_path / "other", *flags)
    checkpoints.write(file, weights, {"mid_block.scale_weight": torch.ones(())})
    with pytest.raises(InputError, match="is quantised with scales"):
        learn(root, tmp_path / "other", *flags)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole safetensors file"):
        learn(root, tmp_path / "other", *flags)
    with pytest.raises(InputError, match="its --model-config too"):
        learn(root, tmp_path / "other", "--model", file)


def test_in_bf16_the_lora_stays_in_fp32_learns_and_resumes_in_fp32(whole, tmp_path):
    first, last = train.main(arguments(whole("flux").root, tmp_path, "--steps", 4, "--precision", "bf16"))
    assert last < first
    AcceleratorState._reset_state(reset_partial_state=True)
    assert learn(whole("flux").root, tmp_path, "--steps", 5)[0][0] == pytest.approx(last, rel=0.02)
    assert {weight.dtype for weight in load_file(tmp_path / LORA_FILE).values()} == {torch.float32}


def test_what_cannot_work_is_refused_before_anything_is_written(whole, tmp_path):
    for cached, given, message in [
        ("flux", "sd3", "does not take the text of FluxPipeline"),
        ("kontext", "flux", "references, which the FluxPipeline in .* does not take"),
        ("qwen-image-edit-plus", "qwen-image-edit", "EditPipeline does not take the text of QwenImageEditPlusPipeline"),
    ]:
        with pytest.raises(InputError, match=message):
            learn(whole(cached).root, tmp_path / "run", "--model", whole(given).root / "model")
    with pytest.raises(InputError, match="The loss is nan at step 1"):
        learn(whole("sd").root, tmp_path / "run", "--steps", 1, "--rate", math.inf)
    with pytest.raises(InputError, match="not for EDMEulerScheduler"):
        Objective(diffusers.EDMEulerScheduler())
    assert not (tmp_path / "run").exists()
    torch.save({"step": 3}, tmp_path / "checkpoint.pt")
    with pytest.raises(InputError, match="is another trainer's"):
        learn(whole("sd").root, tmp_path)
    (tmp_path / "checkpoint.pt").unlink()
    with pytest.raises(SystemExit):
        learn(whole("sd").root, whole("sd").root / "cache/run")
    (tmp_path / LORA_FILE).write_bytes(b"someone's")
    with pytest.raises(SystemExit):
        learn(whole("sd").root, tmp_path)
    assert (tmp_path / LORA_FILE).read_bytes() == b"someone's"
