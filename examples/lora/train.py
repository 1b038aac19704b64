"""Train a LoRA from a cache, or go on with the run in RUN: python -m examples.lora.train CACHE RUN --model REPO"""

import argparse
import math
import sys
from contextlib import nullcontext
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import Tensor
from tqdm import tqdm

import prebake
from prebake import denoisers

from . import samples
from .data import Data, row_weights
from .model import LORA_FILE, Model, add_lora, is_same_model, save_lora, signature
from .objective import Batch, Objective, row_losses

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CHECKPOINT = "checkpoint.pt"


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("cache", help="from prebake build, with the same model")
    add("run", type=Path, help="the folder for the LoRA, its checkpoint and its samples")
    add("--model", required=True, help="a diffusers repository or folder, or a safetensors file with the denoiser")
    add("--model-config", help="for a file: the repository or folder of its configs, and of the VAE for samples")
    add("--expert", choices=("high", "low"), help="which of Wan 2.2's two denoisers, by its level of noise")
    add("--steps", type=int, default=1000, help="of the optimizer, with those already done")
    add("--every", type=int, default=250, help="steps between validations, checkpoints and samples")
    add("--rank", type=int, default=16, help="of the LoRA")
    add("--rate", type=float, default=1e-4, help="of learning")
    add("--batch-size", type=int, default=1, help="rows that each process holds at once")
    add("--accumulate", type=int, default=1, help="batches in a step")
    add("--gradient-checkpointing", action="store_true", help="for less memory and more time")
    add("--precision", choices=DTYPES, default=default_precision(), help="of the denoiser; the LoRA is in fp32")
    add("--caption-dropout", type=float, default=0.0, help="the share of captions")
    add("--background", type=float, default=0.0, help="the weight of what lies outside a mask; 1 ignores masks")
    add("--prior-weight", type=float, default=1.0, help="of the loss on regularisation pictures")
    add("--guidance", type=float, default=1.0, help="that a distilled model, such as Flux, is given in training")
    add("--sample-steps", type=int, default=25, help="of denoising; 0 for no samples")
    add("--sample-guidance", type=float, default=4.0, help="1 for models such as schnell and Z-Image-Turbo")
    add("--seed", type=int, default=0, help="of the LoRA's first weights, the order and the noise")
    args = parser.parse_args(argv)
    for name in ("steps", "every", "rank", "rate", "batch_size", "accumulate"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    for name in ("background", "prior_weight", "sample_steps"):
        if not getattr(args, name) >= 0:
            parser.error(f"--{name.replace('_', '-')} must be 0 or more")
    if args.run.is_file() or ((args.run / LORA_FILE).exists() and not (args.run / CHECKPOINT).exists()):
        parser.error(f"{args.run} is a file, or holds a LoRA and no checkpoint to go on from. Give another RUN")
    if args.run.resolve().is_relative_to(Path(args.cache).resolve()):
        parser.error("RUN must be outside the cache, which holds only its own files")
    return args


def default_precision() -> str:
    if not torch.cuda.is_available():
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def read_checkpoint(path: Path, rank: int) -> dict[str, Any]:
    """Empty for a new run."""
    if not path.exists():
        return {}
    saved: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
    if "signature" not in saved:
        raise prebake.InputError(f"{path} is another trainer's. Give another RUN.")
    if saved["rank"] != rank:
        raise prebake.InputError(f"{path} was trained with --rank {saved['rank']}. Give that, or another RUN.")
    return saved


class Trainer:
    def __init__(self, args: argparse.Namespace, accelerator: Accelerator) -> None:
        self.args, self.accelerator = args, accelerator
        saved = read_checkpoint(args.run / CHECKPOINT, args.rank)
        self.data = Data(args.cache, saved.get("snapshot"))
        for note in self.data.notes:
            self.say(note)
        options = {"seed": args.seed, "device": accelerator.device}
        self.loader = self.data.training(args.batch_size, caption_dropout=args.caption_dropout, **options)
        self.checker = self.data.validation(args.batch_size, **options)

        self.model = Model(args.model, args.model_config, args.expert)
        self.model.check_references(self.data.cache)
        self.objective = Objective(self.model.scheduler(), self.model.span)
        self.denoiser = self.model.denoiser(DTYPES[args.precision])
        denoisers.check(self.denoiser, self.data.cache, pipeline=self.model.pipeline)
        self.signature = signature(self.denoiser)
        if saved and not is_same_model(saved["signature"], self.signature):
            raise prebake.InputError(f"{args.run} was trained on another denoiser. Give that model, or another RUN.")
        # One of two experts cannot make a picture alone.
        self.subjects = samples.subjects(self.data) if args.sample_steps and not args.expert else []
        self.vae = self.model.vae() if self.subjects else None

        torch.manual_seed(args.seed)
        self.weights = add_lora(self.denoiser, args.rank)
        if args.gradient_checkpointing:
            self.denoiser.enable_gradient_checkpointing()
        optimizer = torch.optim.AdamW(self.weights.values(), args.rate)
        self.wrapped, self.optimizer = accelerator.prepare(self.denoiser, optimizer)
        self.stateful = {"optimizer": self.optimizer, "loader": self.loader}
        if accelerator.scaler:
            self.stateful["scaler"] = accelerator.scaler

        self.step: int = saved.get("step", 0)
        if saved:
            self.denoiser.load_state_dict(saved["weights"], strict=False)
            for name in self.stateful.keys() & saved.keys():
                self.stateful[name].load_state_dict(saved[name])
            self.optimizer.param_groups[0]["lr"] = args.rate

    def losses(self, batch: Batch) -> Tensor:
        noisy, timesteps, target = self.objective.noised(batch)
        prediction = denoisers.predict(self.wrapped, batch, noisy, timesteps, guidance=self.args.guidance)
        return row_losses(prediction, target, batch, self.args.background)

    def learn(self, batches: list[Batch]) -> None:
        for batch in batches:
            weights = row_weights(batch, self.args.prior_weight) / (self.args.batch_size * len(batches))
            with nullcontext() if batch is batches[-1] else self.accelerator.no_sync(self.wrapped):
                self.accelerator.backward((self.losses(batch) * weights).sum())
        self.accelerator.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1

    @torch.no_grad()
    def validate(self) -> float:
        """Under the same noise each time."""
        self.checker.set_epoch(0)
        sums = torch.zeros(2, device=self.accelerator.device)
        for batch in self.checker:
            sums += torch.stack([(self.losses(batch) * batch["valid"]).sum(), batch["valid"].sum()])
        total, rows = self.accelerator.reduce(sums, "sum").tolist()
        loss = float(total / rows)
        if not math.isfinite(loss):
            raise prebake.InputError(f"The loss is {loss} at step {self.step}. Lower --rate, or raise --precision.")
        label = "validation loss" if len(self.data.held_out) else "loss on the first training rows"
        self.say(f"step {self.step}: {label} {loss:.4f}")
        return loss

    @property
    def step_folder(self) -> Path:
        return Path(self.args.run, f"step-{self.step:06}")

    def save(self) -> None:
        if not self.accelerator.is_main_process:
            return
        state: dict[str, Any] = {name: part.state_dict() for name, part in self.stateful.items()}
        state["weights"] = {name: weight.detach() for name, weight in self.weights.items()}
        state |= {"step": self.step, "rank": self.args.rank}
        state |= {"signature": self.signature, "snapshot": self.data.cache.snapshot}
        self.args.run.mkdir(parents=True, exist_ok=True)
        torch.save(state, self.args.run / f"{CHECKPOINT}.new")
        (self.args.run / f"{CHECKPOINT}.new").replace(self.args.run / CHECKPOINT)
        for folder in (self.step_folder, self.args.run):
            save_lora(self.denoiser, self.model.prefix, folder)

    def sample(self) -> None:
        """The processes share the samples out. Each has the same noise at every step."""
        args, accelerator = self.args, self.accelerator
        for number in range(accelerator.process_index, len(self.subjects), accelerator.num_processes):
            row, negative = self.subjects[number]
            generator = torch.Generator().manual_seed(args.seed + number)
            noise = torch.randn(row["latents"].shape, generator=generator).to(accelerator.device)
            latents = samples.generate(
                self.denoiser, self.objective, row, negative, noise, args.sample_steps, args.sample_guidance
            )
            raw = self.data.cache.denormalize(latents, "latents")
            samples.save_picture(self.vae, raw, self.step_folder / f"sample-{number + 1}.png")

    def say(self, line: str) -> None:
        if self.accelerator.is_main_process:
            tqdm.write(line)

    def train(self) -> list[float]:
        """Returns the validation losses."""
        data, steps = self.data, self.args.steps
        self.say(
            f"{type(self.denoiser).__name__} ({self.objective.kind}) on {self.accelerator.device}. "
            f"Rows: {len(data.subject)}, and {len(data.prior)} for regularisation. "
            f"Masks: {'yes' if 'mask' in data.cache.columns else 'no'}. Samples: {len(self.subjects)}."
        )
        history = [self.validate()]
        if self.step:
            self.save()  # the last run may have been stopped between its checkpoint and its LoRA
        else:
            self.sample()
        batches = self.loader.forever()
        has_bar = self.accelerator.is_main_process and sys.stderr.isatty()
        for _ in tqdm(range(self.step, steps), initial=self.step, total=steps, leave=False, disable=not has_bar):
            self.learn(list(islice(batches, self.args.accumulate)))
            if self.step % self.args.every == 0 or self.step == steps:
                history.append(self.validate())
                self.save()
                self.sample()
        self.say(f"The LoRA is {self.args.run / LORA_FILE}")
        return history


def main(argv: list[str] | None = None) -> list[float]:
    args = parse(argv)
    has_device = torch.cuda.is_available() or torch.backends.mps.is_available()
    accelerator = Accelerator(
        cpu=not has_device,
        mixed_precision="no" if args.precision == "fp32" else args.precision,
        kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(hours=2))],  # the others wait while one draws a clip
    )
    history = Trainer(args, accelerator).train()
    accelerator.free_memory()  # if DDP's wrapper outlives its process group, torch can deadlock in freeing it
    accelerator.end_training()
    return history


if __name__ == "__main__":
    try:
        main()
    except (prebake.PrebakeError, OSError) as error:  # diffusers raises OSError for a model that it cannot find
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit("Stopped. The same command goes on from the last checkpoint.") from None
