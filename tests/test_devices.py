"""Which GPU a process takes, which thread uses MPS, and the precision of each card. All against stand-ins."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from support import models, pipelines
from support.files import assert_same, fill
from support.functions import letters

import prebake
from prebake import Loader, encoders, sources
from prebake.builder.devices import Downloader
from prebake.builder.executors import make_executor
from prebake.encoders.base import CPU, Environment
from prebake.loading import loader

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SRUN = {"SLURM_STEP_NUM_TASKS": 8, "SLURM_LOCALID": 3}


@pytest.fixture
def machine(monkeypatch):
    """Four GPUs. A tensor made on one is only noted, as the context that it would leave."""
    state, empty = SimpleNamespace(gpus=4, current=0, contexts=set()), torch.empty

    def made(*sizes, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return empty(*sizes, device=device, **options)
        state.contexts.add(index := state.current if (asked := torch.device(device).index) is None else asked)
        return SimpleNamespace(device=torch.device("cuda", index))

    for name in ("LOCAL_RANK", *SRUN):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch, "empty", made)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(state.contexts))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: state.gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda gpu: gpu in state.contexts, raising=False)
    return state


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Ragged text in int8, and a plain tensor."""
    path = tmp_path_factory.mktemp("small")
    source = sources.Tensors({"x": torch.arange(32.0).view(8, 4), "caption": ["a " * row for row in range(8)]})
    text = encoders.Text(models.t5(), models.word_tokenizer(), codec="int8")
    prebake.build(source, path, encoders=text, device="cpu")
    return prebake.open(path)


class TestWhichGpu:
    @pytest.mark.parametrize("device", ["auto", "cuda", torch.device("cuda")], ids=repr)
    @pytest.mark.parametrize(
        ("variables", "state", "expected"),
        [
            pytest.param({}, {}, 0, id="alone"),
            pytest.param({"LOCAL_RANK": 2}, {}, 2, id="torchrun"),
            pytest.param({"LOCAL_RANK": -1}, {}, 0, id="no rank"),
            pytest.param({"LOCAL_RANK": 5}, {}, 1, id="more ranks than GPUs"),
            pytest.param(SRUN, {}, 3, id="srun"),
            pytest.param(SRUN, {"gpus": 1}, 0, id="a GPU bound to each task"),
            pytest.param({"SLURM_LOCALID": 3}, {}, 0, id="no step"),
            pytest.param(SRUN | {"LOCAL_RANK": 1}, {}, 1, id="torchrun under srun"),
            pytest.param({}, {"current": 2, "contexts": [2]}, 2, id="chosen, alone"),
            pytest.param({"LOCAL_RANK": 1}, {"current": 2, "contexts": [2]}, 2, id="chosen"),
            pytest.param({"LOCAL_RANK": 1}, {"contexts": [0]}, 0, id="the first, chosen"),
            pytest.param({"LOCAL_RANK": 1}, {"contexts": [1]}, 1, id="in use, not chosen"),
            pytest.param({"LOCAL_RANK": 1}, {"contexts": [0, 1]}, 1, id="a stray context"),
        ],
    )
    def test_a_build_and_a_loader_take_the_ranks_own(
        self, small, machine, monkeypatch, device, variables, state, expected
    ):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        vars(machine).update(state, contexts=set(before := state.get("contexts", ())))
        assert make_executor("local", device, None).device == torch.device("cuda", expected)
        assert Loader(small, 1, device=device)._device == torch.device("cuda", expected)
        assert machine.contexts == {*before, expected}

    def test_an_index_is_taken_at_its_word(self, small, machine, monkeypatch):
        monkeypatch.setenv("LOCAL_RANK", "2")
        assert make_executor("local", "cuda:0", None).device == torch.device("cuda:0")
        assert Loader(small, 1, device="cuda:0")._device == torch.device("cuda:0")

    def test_a_lone_accelerator_gets_batches_where_its_model_is(self, small, machine, monkeypatch):
        monkeypatch.setattr(loader, "check_accelerator", lambda _: None)
        for name, value in SRUN.items():
            monkeypatch.setenv(name, str(value))
        accelerator = SimpleNamespace(device=torch.device("cuda"))
        assert Loader(small, 1, accelerator=accelerator)._device == torch.device("cuda:0")


def test_the_writer_waits_for_a_result_on_the_results_gpu(monkeypatch):
    current, seen = [0], []

    @contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    event = SimpleNamespace(synchronize=lambda: seen.append(current[-1]))
    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: event))
    downloader = Downloader()
    downloader._devices.add(torch.device("cuda:3"))
    downloader.finish()()
    assert seen == [3]


class TestOnlyTheCallerUsesMps:
    """meta stands in for it."""

    @pytest.mark.parametrize("preload", [False, True])
    def test_in_a_loader(self, small, monkeypatch, preload):
        copies, to = set(), torch.Tensor.to

        def watched(tensor, *arguments, **options):
            if (result := to(tensor, *arguments, **options)).is_meta:
                copies.add((threading.current_thread(), options.get("non_blocking", False)))
            return result

        def noised(batch, random):
            return batch | {"x": batch["x"] + random.normal(4)}

        monkeypatch.setattr(torch.Tensor, "to", watched)
        batches = list(Loader(small, 2, device="meta", preload=preload, transforms=[noised], caption_dropout=0.5))
        assert [batch["text"].is_meta and batch["text"].is_floating_point() for batch in batches] == [True] * 4
        assert copies == {(threading.current_thread(), False)}

    def test_its_threads_still_read_ahead_and_the_batches_are_the_same(self, small, monkeypatch):
        options = {
            "caption_dropout": 0.5,
            "unconditional": "zeros",
            "transforms": [lambda b, r: b | {"u": r.uniform()}],
        }
        expected, readers, read = list(Loader(small, 3, **options)), set(), loader.Steps.read
        monkeypatch.setattr(loader, "takes_threads", lambda _: False)
        monkeypatch.setattr(loader.Steps, "read", lambda *step: readers.add(threading.current_thread()) or read(*step))
        assert_same(list(Loader(small, 3, **options)), expected)
        assert [thread.name for thread in readers] == ["prebake-prefetch"]

    def test_in_a_build(self, src, cache):
        threads = set()

        class OnDevice(torch.Tensor):
            """Notes who works on it. What is copied out of it is plain."""

            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                threads.add(threading.current_thread())
                result = super().__torch_function__(func, types, args, kwargs)
                return args[0] if func is torch.Tensor.copy_ else result

        fill(src, 4)
        marked = encoders.Function("marked", lambda image: image.float().mean((2, 3)).as_subclass(OnDevice))
        assert prebake.build(src, cache, encoders=[marked, letters()], batch_size=1).encoded["marked"] == 4
        assert threads == {threading.current_thread()}


class TestPrecision:
    @pytest.fixture
    def on(self, monkeypatch):
        """Each encoder's precision on a card of that generation, or on MPS."""

        def precisions(card, wanted, **earlier):
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (card, 0))
            environment = Environment(torch.device("mps" if card == "mps" else "cuda:0"), precisions=earlier)
            return [encoder._prepare(environment).settings["precision"] for encoder in wanted]

        return precisions

    @pytest.mark.parametrize(("card", "safe", "other"), [(8, "bf16", "bf16"), (7, "fp16", "fp32"), (6, "fp32", "fp32")])
    def test_only_models_that_stay_within_fp16_run_in_it(self, on, saved, tmp_path, card, safe, other):
        mended = models.save(tmp_path, models.vae(force_upcast=False))
        within = [encoders.Text(saved / "clip"), encoders.Features(saved / "dinov2"), encoders.Latents(mended)]
        assert on(card, within) == [safe] * 3
        assert on(card, [encoders.Text(saved / "t5"), encoders.Latents(saved / "vae")]) == [other] * 2

    @pytest.mark.parametrize(("family", "text"), [("sdxl", "fp16"), ("flux", "fp32")])
    def test_a_pipelines_vae_and_text_are_settled_apart(self, on, tmp_path, family, text):
        folder = models.save(tmp_path, pipelines.make(family))
        assert on("mps", encoders.from_pipeline(folder)) == ["fp32", text]

    def test_a_cache_keeps_its_own(self, on, saved):
        assert on(7, [encoders.Text(saved / "clip")], text="fp32") == ["fp32"]

    @pytest.mark.parametrize(("model", "warns"), [("clip", False), ("t5", True)])
    def test_a_model_that_inherits_fp16_and_may_overflow_says_so(self, saved, model, warns):
        prepared = encoders.Text(saved / model)._prepare(Environment(torch.device("cpu"), precisions={"text": "fp16"}))
        assert (prepared.settings["precision"], "may overflow" in str(prepared.warnings)) == ("fp16", warns)

    def test_an_encoder_that_was_left_out_comes_back_in_its_own(self, src, cache, saved):
        fill(src, 2)
        for wanted in (encoders.Features(saved / "dinov2", precision="fp16"), encoders.Pixels()):
            prebake.build(src, cache, encoders=wanted, size=32, device="cpu")
        report = prebake.build(src, cache, encoders=encoders.Features(saved / "dinov2"), size=32, device="cpu")
        assert report.encoded == {"features": 0}

    def test_wans_vae_and_image_encoder_keep_fp32_unless_the_cache_has_another(self, on, tmp_path):
        wanted = encoders.from_pipeline(models.save(tmp_path, pipelines.make("wan i2v")))
        assert [encoder.name for encoder in wanted] == ["latents", "text", "condition", "image_embeds"]
        assert on(9, wanted) == ["fp32", "bf16", "fp32", "fp32"]
        assert on(9, wanted, latents="bf16", condition="bf16", image_embeds="bf16") == ["bf16"] * 4

    def test_what_overflows_fp16_is_rejected_and_not_stored(self, src, cache):
        fill(src, 2)
        model = models.clip_text()
        with torch.no_grad():
            next(weight for name, weight in model.named_parameters() if name.endswith("fc2.bias")).fill_(1e5)
        text = encoders.Text(model, models.clip_tokenizer(), precision="fp16")
        with pytest.raises(prebake.PrebakeError, match=r"computed in fp16\. Try the precision fp32"):
            prebake.build(src, cache, encoders=text, device=CPU)
