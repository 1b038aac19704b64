"""A Loader under accelerate and Lightning: two processes train, stop in mid-epoch, and resume.

torchrun --nproc-per-node 2 examples/frameworks.py accelerate FOLDER
torchrun --nproc-per-node 2 examples/frameworks.py lightning FOLDER
"""

import sys
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

import prebake

ROWS, STOP, STEPS = 50, 3, 14  # two epochs of seven global batches of eight


def loss_of(model: nn.Module, batch: dict[str, Any], seen: list[int]) -> torch.Tensor:
    seen += batch["row"][batch["valid"]].tolist()
    return (model(batch["x"]).square().mean(1) * batch["weight"]).sum()


def with_accelerate(cache: prebake.Cache, folder: Path, seen: list[int]) -> None:
    from accelerate import Accelerator

    for resumed in (False, True):
        accelerator = Accelerator(cpu=not torch.cuda.is_available())
        model = nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        loader = prebake.Loader(cache, 4, accelerator=accelerator)
        accelerator.register_for_checkpointing(loader)
        if resumed:
            accelerator.load_state(str(folder / "state"))
        for batch in islice(loader.forever(), STEPS - STOP if resumed else STOP):
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, batch, seen))
            optimizer.step()
        accelerator.wait_for_everyone()
        accelerator.save_state(str(folder / "state"))
        accelerator.wait_for_everyone()


def with_lightning(cache: prebake.Cache, folder: Path, seen: list[int]) -> None:
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
            return loss_of(self.layer, batch, seen)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.1)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=STOP, save_top_k=-1)
    for steps, checkpoint in ((STOP, None), (STEPS, folder / f"step={STOP}.ckpt")):
        trainer = lightning.Trainer(max_steps=steps, devices=2, strategy="ddp", logger=False, callbacks=[saving])
        trainer.fit(Model(), prebake.Loader(cache, 4), ckpt_path=checkpoint)


def main(framework: str, folder: Path) -> None:
    tensors = {"row": torch.arange(ROWS), "x": torch.linspace(0, 1, ROWS * 4).view(ROWS, 4)}
    prebake.build(prebake.sources.Tensors(tensors), folder / "cache")
    seen: list[int] = []
    {"accelerate": with_accelerate, "lightning": with_lightning}[framework](
        prebake.open(folder / "cache"), folder, seen
    )
    everyone: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyone, seen)
    counts = torch.tensor([row for rows in everyone for row in rows]).bincount(minlength=ROWS)
    print(f"{len(everyone)} ranks saw each row between {counts.min()} and {counts.max()} times")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
