"""Lightning's own Trainer, whose private ways the loader follows. These tests fail if those change."""

import json

import pytest
import torch
from support.ranks import run_ranks

from prebake import Loader

lightning = pytest.importorskip("lightning")
Checkpoint = lightning.pytorch.callbacks.ModelCheckpoint
# Lightning warns of workers, folders in use and torch's deprecations, none of which is the loader's doing.
pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch):
        self.trained.append(batch["row"].tolist())
        return self.layer(batch["row"][:, None].float()).sum()

    def validation_step(self, batch):
        self.validated += batch["row"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


def fit(*loaders, model=None, saving=(), checkpoint=None, **options):
    model = model or Model()
    trainer = lightning.Trainer(callbacks=list(saving), enable_checkpointing=bool(saving), **QUIET, **options)
    trainer.fit(model, *loaders, ckpt_path=checkpoint)
    return model, trainer


def plain(cache, epochs, limit=None):
    loader, batches = Loader(cache, 4), []
    for _ in range(epochs):
        batches += [batch["row"].tolist() for batch in loader][:limit]
    return batches


@pytest.mark.parametrize("validation", [None, 1.0, 2], ids="validation={}".format)
@pytest.mark.parametrize("limit", [None, 3], ids="limit={}".format)
@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 11}], ids=str)
def test_every_checkpoint_resumes_with_the_batches_of_the_whole_run(numbered, tmp_path, end, limit, validation):
    cache, options = numbered(16), end | {"limit_train_batches": limit, "val_check_interval": validation}

    def loaders():
        return [Loader(cache, 4), Loader(cache, 8)] if validation else [Loader(cache, 4)]

    expected = plain(cache, end.get("max_epochs", 4), limit)[: end.get("max_steps")]
    by_step = Checkpoint(tmp_path, "every-{step}", every_n_train_steps=1, save_top_k=-1)
    by_default = Checkpoint(tmp_path, "default-{step}", save_top_k=-1)
    assert fit(*loaders(), saving=[by_step, by_default], **options)[0].trained == expected
    assert list(tmp_path.glob("default-step=[468].ckpt"))
    for path in tmp_path.glob("*=[4568].ckpt"):
        step = int(path.stem[-1])
        assert fit(*loaders(), checkpoint=path, **options)[0].trained == expected[step:], path.name


def test_a_run_that_max_steps_stopped_in_mid_epoch_can_be_made_longer(numbered, tmp_path):
    cache, saving = numbered(16), Checkpoint(tmp_path)
    _, trainer = fit(Loader(cache, 4), saving=[saving], max_steps=6)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    for path in (saving.best_model_path, tmp_path / "after.ckpt"):
        assert fit(Loader(cache, 4), checkpoint=path, max_steps=16)[0].trained == plain(cache, 4)[6:]


def test_a_loader_made_anew_for_each_epoch_goes_on(numbered):
    class Reloading(Model):
        def train_dataloader(self):
            return Loader(numbered(16), 4)

    model, _ = fit(model=Reloading(), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert model.trained == plain(numbered(16), 3)


def test_the_shorter_of_two_loaders_never_repeats_an_epoch_and_resumes(numbered, tmp_path):
    class Both(Model):
        def training_step(self, batch):
            return super().training_step(batch["short"])

    def run(**options):
        loaders = {"long": Loader(numbered(20), 4), "short": Loader(short, 4)}
        return fit(loaders, model=Both(), max_epochs=3, **options)[0].trained

    short = numbered(16).select(slice(8))
    expected = [rows for first in (0, 6, 12) for rows in plain(short, 9)[first : first + 5]]
    by_step = Checkpoint(tmp_path, "every-{step}", every_n_train_steps=1, save_top_k=-1)
    assert run(saving=[by_step, Checkpoint(tmp_path, "default-{step}", save_top_k=-1)]) == expected
    for name, step in [("default", 5), *(("every", step) for step in range(5, 10))]:
        assert run(checkpoint=tmp_path / f"{name}-step={step}.ckpt") == expected[step:], (name, step)


def test_an_epoch_that_the_user_sets_is_where_lightning_starts(numbered):
    loader = Loader(numbered(16), 4)
    loader.set_epoch(2)
    assert fit(loader, max_epochs=2)[0].trained == plain(numbered(16), 4)[8:]


def test_validation_is_whole_and_the_same_after_a_resume(numbered, tmp_path):
    cache, options = numbered(16), {"max_epochs": 3, "num_sanity_val_steps": 0}
    saving = Checkpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole, _ = fit(Loader(cache, 4), Loader(cache, 8), saving=[saving], **options)
    resumed, _ = fit(Loader(cache, 4), Loader(cache, 8), checkpoint=tmp_path / "epoch=0.ckpt", **options)
    assert sorted(whole.validated) == sorted([*range(16)] * 3)
    assert resumed.validated == whole.validated[16:]


TWO_RANKS = """
import json, os, sys, warnings, lightning, torch, prebake
warnings.simplefilter("ignore")
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        runs[-1].append(batch["row"].tolist())
        return self.layer(batch["row"][:, None].float()).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)
runs, folder, Checkpoint = [], sys.argv[2], lightning.pytorch.callbacks.ModelCheckpoint
for name in (None, "epoch=1", "step=6"):
    runs.append([])
    saving = [Checkpoint(folder, "{epoch}", save_top_k=-1)]
    saving.append(Checkpoint(folder, "{step}", every_n_train_steps=6, save_top_k=-1))
    trainer = lightning.Trainer(max_epochs=3, devices=2, strategy="ddp", callbacks=saving, **json.loads(sys.argv[3]))
    trainer.fit(Model(), prebake.Loader(prebake.open(sys.argv[1]), 2), ckpt_path=name and f"{folder}/{name}.ckpt")
print(json.dumps(runs), flush=True)
os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
"""


def test_two_ranks_resume_from_the_end_and_the_middle_of_an_epoch(numbered, tmp_path):
    cache, script = numbered(16), tmp_path / "train.py"
    script.write_text(TWO_RANKS)
    outputs = run_ranks(script, cache._snapshot.storage.label, tmp_path, json.dumps(QUIET))
    for rank, output in enumerate(outputs):
        own = [rows[2 * rank : 2 * rank + 2] for rows in plain(cache, 3)]
        assert json.loads(output.splitlines()[-1]) == [own, own[8:], own[6:]]
