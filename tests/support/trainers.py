"""Run as a program: start a trainer's own scripts with an export's flags, and save what would reach their denoisers.

    python trainers.py musubi|sd-scripts CHECKOUT JOBS.json

Only `train` is replaced. What stands in for it loads no model, so any attempt to encode fails.
"""

import importlib
import importlib.machinery
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import accelerate
import diffusers
import torch
import transformers
from safetensors.torch import save_file

_PROBED_WEIGHTS = ("blocks.0.cross_attn.k.weight", "double_blocks.0.img_attn_k.weight")


class ReachedError(Exception):
    """The trainer has made its denoiser's arguments from a batch."""


class Denoiser:
    """Has what the trainers ask of a denoiser before they call it."""

    def __init__(self):
        self.all_patch_size, self.config = (2,), SimpleNamespace(patch=2)
        self.patch_size, self.hidden_size, self.heads_num, self.rope_dim_list = [1, 2, 2], 12, 1, [4, 4, 4]

    def __call__(self, *arguments, **options):
        raise ReachedError

    def get_mod_vectors(self, **options):
        return None


def reach_denoiser(step, *arguments):
    try:
        step(*arguments)
    except ReachedError:
        return
    raise AssertionError("the denoiser was not called")


def stand_in_for(*names):
    """For modules that serve only to encode or to draw samples, and that our environment lacks or cannot import."""
    for module, classes in ((diffusers, ["AutoencoderKL"]), (transformers, ["CLIPTextModel", "CLIPImageProcessor"])):
        for name in classes:
            getattr(module, name)  # they look for the real torchvision as they load
    for name in names:
        sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))


def musubi_batches(trainer, args):
    trainer._validate_args_and_init(args)
    group, _, _ = trainer._build_dataset(args)
    accelerator = SimpleNamespace(device="cpu", autocast=torch.no_grad, unwrap_model=lambda model: model)
    for index in range(len(group)):
        batch = group[index]
        latents = trainer.scale_shift_latents(batch["latents"])
        noise, timesteps = torch.randn_like(latents), torch.full((len(latents),), 500.0)
        reach_denoiser(
            trainer.call_dit, args, accelerator, Denoiser(), latents, batch, noise, noise, timesteps, torch.float32
        )
        yield batch | {"latents": latents}


def sd_scripts_batches(trainer, args):
    from library import config_util, strategy_base, train_util

    train_util.verify_training_args(args)
    train_util.prepare_dataset_args(args, True)
    strategy_base.LatentsCachingStrategy._strategy = trainer.get_latents_caching_strategy(args)
    strategy_base.TokenizeStrategy._strategy = SimpleNamespace(tokenize=lambda caption: [torch.zeros(1, 1)])
    generator = config_util.BlueprintGenerator(config_util.ConfigSanitizer(True, True, args.masked_loss, True))
    blueprint = generator.generate(config_util.load_user_config(args.dataset_config), args)
    group, _ = config_util.generate_dataset_group_by_blueprint(blueprint.dataset_group)
    trainer.assert_extra_args(args, group, None)
    accelerator = accelerate.Accelerator(cpu=True)
    assert args.cache_latents
    group.new_cache_latents(None, accelerator)
    texts = trainer.get_text_encoder_outputs_caching_strategy(args)
    strategy_base.TextEncoderOutputsCachingStrategy._strategy = texts
    if texts:
        assert not texts.is_partial
        group.new_cache_text_encoder_outputs([None] * 3, accelerator)
    group.set_current_strategies()
    encoding = strategy_base.TextEncodingStrategy._strategy = trainer.get_text_encoding_strategy(args)
    scheduler = trainer.get_noise_scheduler(args, "cpu")
    for index in range(len(group)):
        batch = group[index]
        if texts:  # SD's own text encoder would be needed here
            models = (None, Denoiser(), None, None)  # the text encoders, the denoiser, the LoRA and the VAE
            rest = (accelerator, args, encoding, None, True, False)
            reach_denoiser(trainer.process_batch, dict(batch), *models, scheduler, torch.float32, torch.float32, *rest)
        yield batch | {"latents": trainer.shift_scale_latents(args, batch["latents"])}


def main(to, checkout, jobs):
    if to == "musubi":
        sys.path.insert(0, str(checkout / "src"))
        stand_in_for("torchvision", "torchvision.transforms", "torchvision.transforms.functional", "ftfy")
        torch.cuda.current_device = lambda: "cpu"  # Wan's T5 asks as it is imported
        base = importlib.import_module("musubi_tuner.training.trainer_base").NetworkTrainer
        # Some scripts look up the dtype of the denoiser's file before anything else.
        weights = jobs.with_name("denoiser.safetensors")
        save_file({name: torch.zeros(1, dtype=torch.bfloat16) for name in _PROBED_WEIGHTS}, weights)
        batches, more, package = musubi_batches, ["--dit", str(weights), "--mixed_precision", "bf16"], "musubi_tuner."
    else:
        sys.path.insert(0, str(checkout))
        samplers = ("library.lpw_stable_diffusion", "library.sdxl_lpw_stable_diffusion")
        stand_in_for("torchvision", "torchvision.transforms", *samplers)
        base = importlib.import_module("train_network").NetworkTrainer
        batches, more, package = sd_scripts_batches, ["--train_batch_size", "2"], ""

    for job in json.loads(jobs.read_text()):

        def train(trainer, args, job=job):
            importlib.import_module(package + args.network_module)
            torch.save(list(batches(trainer, args)), job["result"])

        base.train = train
        sys.argv = [job["script"], *job["flags"], *more]
        if job["script"] == "train_network.py":  # run as a program, it would define the class anew
            train(base(), sys.modules["train_network"].setup_parser().parse_args())
        else:
            runpy.run_path(str(checkout / job["script"]), run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
