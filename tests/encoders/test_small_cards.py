"""Text encoders on little memory: offloaded, quantised, and without the parts that encoding never uses."""

import copy
import os
import signal
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import transformers
from support import models, pipelines, recent_pipelines
from support.files import ROOT, assert_same, fill, importing_from, python, rows
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import prebake
from prebake import InputError, encoders
from prebake.builder.memory import advice_for_encoding, advice_for_opening
from prebake.encoders.base import Environment
from prebake.encoders.models import fitting, quantising, weights
from prebake.encoders.models.fitting import Fitting, TextNetwork, fit
from prebake.encoders.models.loading import Model
from prebake.encoders.models.offloading import StandIn
from prebake.errors import EncoderError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
CPU = torch.device("cpu")
CAPTIONS = ["a cat", "the big red dog runs on the mat", ""]
FAMILIES = ["sdxl", "sd3", "flux", "flux2", "klein", "sana", "qwen", "wan", "hunyuan"]
RECENT_FAMILIES = ["z-image", "krea2", "anima", "ideogram4", "ernie-image", "hidream", "hunyuan-video-1.5"]
IDS = torch.arange(4, 16).view(2, 6)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def llama(layers=12, kind="LlamaModel", **sizes):
    config = transformers.LlamaConfig(**pipelines.LANGUAGE | {"num_hidden_layers": layers} | sizes)
    return models.seeded(lambda: getattr(transformers, kind)(config))


def text(model, **options):
    return encoders.Text(model, models.word_tokenizer(), **{"dtype": "fp32", "precision": "fp32"} | options)


def encoded(encoder, captions=CAPTIONS, device=CPU):
    """Its fingerprint and its fields."""
    prepared = encoder._prepare(Environment(device))
    with prepared.open() as encode:
        return prepared.fingerprint, dict(encode(list(captions)).fields)


@contextmanager
def running(model, deepest=None, precision="fp32", **options):
    network = TextNetwork(Model(model, None), {"quantised": None}, deepest)
    with fit("text", {"model": network}, precision, Fitting(**options), Environment(CPU)).open() as loaded:
        yield loaded["model"]


def state(model):
    """All of a model that a run might leave changed."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return (
        [(name, id(tensor), tensor.data_ptr(), tensor.dtype, tensor.tolist()) for name, tensor in tensors],
        [(module.training, vars(module).get("forward"), len(module._forward_hooks)) for module in model.modules()],
    )


class Copies(TorchDispatchMode):
    """Counts the values that torch has copied out of a model's weights. `peak` is the most alive at once."""

    def __init__(self, model):
        super().__init__()
        self.names = {weight.untyped_storage().data_ptr(): name for name, weight in model.named_parameters()}
        self.alive, self.read, self.peak = [], set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten._to_copy.default and (name := self.names.get(args[0].untyped_storage().data_ptr())):
            self.read.add(name)
            self.alive = [(storage, count) for storage, count in self.alive if not storage.expired()]
            self.alive.append((StorageWeakRef(result.untyped_storage()), result.numel()))
            self.peak = max(self.peak, sum(count for _, count in self.alive))
        return result


class TestOffloading:
    @pytest.mark.parametrize("family", [*FAMILIES, *RECENT_FAMILIES])
    def test_it_changes_no_bit_and_no_key_of_a_family(self, family):
        pipeline = (pipelines if family in FAMILIES else recent_pipelines).make(family)
        options = {"precision": "bf16", "max_length": 24 if family in ("flux", "flux2", "klein") else None}
        plain, offloaded = (
            encoded(encoders.from_pipeline(pipeline, offload=offload, **options)[1], CAPTIONS[:2])
            for offload in (False, True)
        )
        assert plain[1]["value"][0].isfinite().all()
        assert_same(list(plain), list(offloaded))

    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    @pytest.mark.parametrize("make", [models.t5, models.clip_text, models.bert])
    def test_it_changes_no_bit_of_a_lone_model(self, make, precision):
        """In fp16, T5 keeps `wo` in fp32, and looks at its dtype before calling it."""
        model = make().bfloat16()
        plain, offloaded = (encoded(text(model, precision=precision, offload=offload)) for offload in (False, True))
        assert_same(list(plain), list(offloaded))

    def test_bare_fp8_weights_are_widened_as_they_are_used(self):
        model = models.t5().to(torch.float8_e4m3fn)
        assert_same(encoded(text(model, offload=True))[1], encoded(text(copy.deepcopy(model).float()))[1])

    def test_under_a_third_of_the_weights_are_on_the_device_at_once(self):
        """On a CPU, a weight is on the device once it is cast to the precision of the run."""
        model, peaks = llama().bfloat16(), {}
        for offload in (False, True):
            with Copies(model) as copies:
                encoded(text(model, offload=offload))
            peaks[offload] = copies.peak / model.num_parameters()
        assert peaks[False] == 1
        assert 0 < peaks[True] < 1 / 3

    def test_a_model_says_where_it_runs_and_computes_there(self):
        """With "meta" for a second device. Norms are sent ahead, since torch cannot swap their data for meta's."""
        model = models.t5()
        for layer in model.modules():
            if "Norm" in type(layer).__name__:
                layer.to("meta")
        with running(model, precision="bf16", offload=True, device="meta") as network:
            assert (network.device.type, network.dtype) == ("meta", torch.bfloat16)
            result = network(IDS.repeat(6, 1).to(network.device)).last_hidden_state
        assert (result.device.type, result.dtype, model.device) == ("meta", torch.bfloat16, CPU)

    def test_a_weight_may_be_used_without_calling_its_layer(self):
        model = llama(1).bfloat16()
        mlp = model.layers[0].mlp
        expected = torch.cat([mlp.up_proj.weight, mlp.gate_proj.weight]).float()
        with running(model, offload=True):
            assert_same(torch.cat([mlp.up_proj.weight, mlp.gate_proj.weight]), expected)
            assert_same(torch.add(0, other=mlp.up_proj.weight.T), expected[:32].T)

    @pytest.mark.parametrize("options", [{"offload": True}, {"quantize": "nf4"}])
    def test_a_loaded_model_is_left_as_it_was(self, options):
        model = llama(4, "LlamaForCausalLM", tie_word_embeddings=True).train()
        model.lm_head.forward = model.lm_head.forward  # as a patch would be
        before = state(model)
        with pytest.raises(IndexError), running(model, 2, "bf16", **options) as network:
            network(IDS + 64)
        assert state(model) == before

    @pytest.mark.parametrize(("free", "offload", "offloaded"), [(3, None, False), (1.5, None, True), (0, False, False)])
    def test_what_does_not_fit_with_its_activations_is_offloaded(self, monkeypatch, caplog, free, offload, offloaded):
        model = llama().bfloat16()
        monkeypatch.setattr(fitting, "free_memory", lambda device: free * 4 * model.num_parameters())
        with running(model, offload=offload) as network:
            assert isinstance(network.layers[0].mlp.up_proj.weight, StandIn) == offloaded
        assert ("so it is offloaded" in caplog.text) == offloaded

    def test_a_named_model_in_workers_reuses_and_gives_the_same_entries(self, src, cache, tmp_path, saved):
        def t5(**options):
            return encoders.Text(saved / "t5", precision="bf16", **options)

        fill(src, 2)
        prebake.build(src, cache, encoders=t5(), batch_size=1)
        fill(src, 3)
        report = prebake.build(src, cache, encoders=t5(offload=True), batch_size=1, device="cpu,cpu")
        assert (report.encoded, report.warnings) == ({"text": 1}, [])
        prebake.build(src, tmp_path / "plain", encoders=t5(), batch_size=1)
        assert_same(rows(cache), rows(tmp_path / "plain"))


class TestUnusedParts:
    @pytest.mark.parametrize(("deepest", "layers"), [(3, 3), (-2, 5), (-3, 4), (6, 6), (-1, 6), (0, 1)])
    @pytest.mark.parametrize(
        "make", [lambda: llama(6, "LlamaForCausalLM"), lambda: models.clip_text(num_hidden_layers=6)]
    )
    def test_states_keep_their_places_and_later_layers_are_not_touched(self, make, deepest, layers):
        model = make().bfloat16()
        expected = copy.deepcopy(model)
        for weight in expected.parameters():
            weight.data = weight.float()
        expected = expected(IDS, output_hidden_states=True).hidden_states
        with Copies(model) as copies, running(model, deepest) as network:
            found = network(IDS, output_hidden_states=True).hidden_states
        assert_same(found[deepest], expected[deepest])
        assert_same(list(found[: layers + 1]), list(expected[: layers + 1]))
        assert [bool(state.isnan().all()) for state in found[layers + 1 :]] == [True] * (6 - layers)
        assert {int(name.split("layers.")[1][0]) for name in copies.read if "layers." in name} == set(range(layers))
        assert "lm_head.weight" not in copies.read

    def test_a_t5_blocks_position_bias_is_handed_on(self):
        model = models.t5()
        expected = model(IDS, output_hidden_states=True).hidden_states[1]
        with running(model, -2) as network:
            assert_same(network(IDS, output_hidden_states=True).hidden_states[-2], expected)

    @pytest.mark.parametrize("family", ["flux2", "qwen"])
    def test_a_vision_tower_and_a_head_are_not_touched(self, family):
        model = pipelines.make(family).text_encoder
        with Copies(model) as copies, running(model, -1, "bf16") as network:
            network(IDS)
        assert copies.read == {name for name, _ in model.named_parameters() if "language_model" in name}

    def test_they_do_not_count_towards_fitting(self, monkeypatch, caplog):
        model = llama(12, "LlamaForCausalLM").bfloat16()
        monkeypatch.setattr(fitting, "free_memory", lambda device: 4 * model.num_parameters())
        with running(model, 3):
            assert not caplog.text
        with running(model):
            assert "offloaded" in caplog.text


_BITSANDBYTES = """
import sys, torch
from bitsandbytes import functional

weight = torch.load(sys.argv[1])
codes, scales, _ = functional.int8_vectorwise_quant(weight.view(-1, 64))
int8 = functional.int8_vectorwise_dequant(codes, scales).view(weight.shape)
nf4 = functional.dequantize_4bit(*functional.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
torch.save({"int8": int8, "nf4": nf4}, sys.argv[1])
"""


def roundtrip(weight, method):
    return quantising.quantise(weight, method, CPU, CPU).expanded(CPU, torch.float32)


class TestQuantising:
    def test_the_weights_are_those_of_bitsandbytes(self, tmp_path):
        quantisers = ROOT / ".venv" / "quantisers"
        if not quantisers.is_dir():
            pytest.skip("needs the quantisers that make installs")
        weight = torch.randn(48, 128, generator=torch.Generator().manual_seed(0))
        torch.save(weight, tmp_path / "weight.pt")
        environment = importing_from(quantisers) | {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
        python(_BITSANDBYTES, tmp_path / "weight.pt", env=environment)
        for method, expected in torch.load(tmp_path / "weight.pt").items():
            assert_same(roundtrip(weight, method), expected, rtol=1e-6, atol=0)

    @pytest.mark.parametrize(("method", "step", "size"), [("int8", 0.004, 68), ("nf4", 0.16, 36)])
    def test_pieces_blocks_of_zeros_and_a_short_last_block(self, monkeypatch, method, step, size):
        weight = torch.linspace(-1, 1, 7 * 43).view(7, 43)
        weight[:2] = 0
        whole = roundtrip(weight, method)
        monkeypatch.setattr(quantising, "_BLOCKS_AT_ONCE", 2)
        assert_same(roundtrip(weight, method), whole)
        assert_same(whole, weight, rtol=0, atol=step)
        assert not whole[:2].any()
        kept = quantising.quantise(weight, method, CPU, CPU)
        assert kept.codes.nbytes + kept.scales.nbytes == quantising.quantised_bytes(weight, method) == 5 * size

    @pytest.mark.parametrize("method", ["int8", "nf4"])
    def test_it_is_the_model_with_rounded_linear_layers_offloaded_or_not(self, method):
        model, rounded = models.t5(), models.t5()
        for layer in rounded.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.copy_(roundtrip(layer.weight, method))
        kept, offloaded = (encoded(text(model, quantize=method, offload=offload)) for offload in (False, True))
        assert_same(list(kept), list(offloaded))
        assert_same(kept[1], encoded(text(rounded))[1])
        assert not torch.equal(kept[1]["value"], encoded(text(model))[1]["value"])
        alone = encoded(text(model, quantize=method), CAPTIONS[1:2])[1]["value"]
        assert_same(alone[0], kept[1]["value"][1], rtol=1e-5, atol=1e-5)

    def test_it_is_in_the_key_and_the_build_says_so(self, src, cache, saved, caplog):
        caplog.set_level("INFO", "prebake")
        fill(src, 2)
        for method, count, is_reason in [("int8", 3, False), (None, 3, True), ("nf4", 3, True), ("int8", 0, False)]:
            caplog.clear()
            report = prebake.build(src, cache, encoders=encoders.Text(saved / "t5", quantize=method))
            assert (report.encoded, report.warnings) == ({"text": count}, [])
            assert ("quantisation changed" in caplog.text) == is_reason

    @pytest.mark.parametrize("options", [{"quantize": "int8"}, {"offload": True}])
    def test_a_model_that_is_quantised_already_is_refused(self, options):
        model = models.t5()
        layer = model.encoder.block[0].layer[0].SelfAttention.v
        layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
        with pytest.raises(
            InputError, match=f"T5EncoderModel is quantised already, so it takes no {next(iter(options))}"
        ):
            encoded(text(model, **options))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"offload": "yes"}, "offload must be True, False or None"),
        ({"quantize": "int4"}, "quantize must be one of 'int8', 'nf4'"),
        ({"device": "cuda:0,cuda:1"}, "device must be one such as 'cpu'"),
        ({"device": 1}, "device must be one such as 'cpu'"),
    ],
)
def test_bad_options_are_refused_at_once(options, words):
    with pytest.raises(InputError, match=words):
        encoders.Text("never/read", **options)


class TestOwnDevice:
    def test_it_replaces_the_builds_and_is_not_in_the_key(self):
        model = models.t5()
        assert_same(list(encoded(text(model, device="cpu"), device=torch.device("meta"))), list(encoded(text(model))))
        with pytest.raises(InputError, match="'cuda:99' is not available"):
            encoded(text(model, device="cuda:99"))

    def test_one_copy_runs_however_many_workers_there_are(self, src, cache):
        fill(src, 3)
        model, processes = models.t5(), []
        model.encoder.register_forward_hook(lambda *_: processes.append(os.getpid()))
        report = prebake.build(src, cache, encoders=text(model, device="cpu"), device="cpu,cpu", batch_size=1)
        assert (report.encoded, processes) == ({"text": 4}, [os.getpid()] * 4)


def starved(model, fits=lambda layer, batch: False):
    """Its first matrix runs out of memory unless it `fits`. Returns the sizes of the batches that reach it."""
    sizes = []

    def check(layer, inputs):
        sizes.append(len(inputs[0]))
        if not fits(layer, inputs[0]):
            raise torch.OutOfMemoryError("CUDA out of memory")

    next(layer for layer in model.modules() if type(layer) is torch.nn.Linear).register_forward_pre_hook(check)
    return sizes


def is_offloaded(layer, batch):
    return isinstance(layer.weight, StandIn)


class TestOutOfMemory:
    def test_a_batch_of_one_that_does_not_fit_is_offloaded_and_batches_grow_again(self, src, cache, tmp_path, caplog):
        fill(src, 8)
        model = models.t5()
        sizes = starved(model, is_offloaded)
        prebake.build(src, cache, encoders=text(model), batch_size=4)
        assert sizes == [4, 2, 1, 4, 4, 1]
        assert caplog.text.count("text ran out of memory on cpu, so it is offloaded") == 1
        prebake.build(src, tmp_path / "plain", encoders=text(models.t5()), batch_size=4)
        assert_same(rows(cache), rows(tmp_path / "plain"))

    def test_a_pipelines_text_recovers_and_is_advised_alike(self, src, cache, caplog):
        fill(src, 2)
        pipeline = pipelines.make("flux")
        starved(pipeline.text_encoder_2, is_offloaded)
        with pytest.raises(EncoderError, match="Try --offload, --quantize int8, --text-precision bf16"):
            prebake.build(src, cache, encoders=encoders.from_pipeline(pipeline, offload=False, max_length=8)[1])
        report = prebake.build(src, cache, encoders=encoders.from_pipeline(pipeline, max_length=8)[1])
        assert report.encoded == {"text": 3}
        assert "so it is offloaded" in caplog.text

    def test_the_spot_check_offloads_too_or_says_what_would_help(self, src, cache):
        fill(src, 2)
        model = models.t5()
        prebake.build(src, cache, encoders=text(model))
        starved(model, is_offloaded)
        report = prebake.build(src, cache, encoders=text(model))
        assert (report.encoded, report.warnings) == ({"text": 0}, [])
        with pytest.raises(EncoderError, match=r"failed on .* Try --offload, --quantize int8"):
            prebake.build(src, cache, encoders=text(model, offload=False))

    def test_loading_falls_back_on_offloading_unless_that_is_forbidden(self, src, cache, monkeypatch):
        def cast(tensor, device, dtype, channels_last):
            if tensor.ndim > 1:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return tensor.to(device, dtype)

        fill(src, 2)
        monkeypatch.setattr(weights, "_cast_tensor", cast)
        with pytest.raises(EncoderError, match=r"text does not fit on cpu\. Try --offload, --quantize int8 or a dev"):
            prebake.build(src, cache, encoders=text(models.t5(), precision="bf16", offload=False))
        assert prebake.build(src, cache, encoders=text(models.t5(), precision="bf16")).encoded == {"text": 3}

    @pytest.mark.parametrize(
        ("options", "advice"),
        [
            ({"offload": False}, "--offload, --quantize int8, --text-precision bf16 or "),
            ({"offload": False, "quantize": "int8", "precision": "bf16"}, "--offload, --quantize nf4 or "),
            ({"offload": False, "quantize": "nf4", "precision": "fp16"}, "--offload or "),
            ({}, "--text-precision bf16 or "),
            ({"precision": "bf16"}, ""),
        ],
    )
    def test_the_error_names_only_what_would_help_text(self, src, cache, options, advice):
        fill(src, 1)
        starved(model := models.t5())
        with pytest.raises(EncoderError, match=rf"\. Try {advice}a device with more memory\.$"):
            prebake.build(src, cache, encoders=text(model, **options))

    def test_text_on_another_device_may_move_to_the_cpu(self):
        prepared = text(models.t5(), precision="bf16", offload=True)._prepare(Environment(torch.device("meta")))
        assert advice_for_encoding(prepared) == "Try --text-device cpu or a device with more memory."

    def test_the_error_names_only_what_would_help_a_vae(self, src, cache):
        fill(src, 1)
        starved(vae := models.vae())
        with pytest.raises(EncoderError, match=r"Try --tiling, a smaller size \(--size\), --precision bf16 or a dev"):
            prebake.build(src, cache, encoders=encoders.Latents(vae))
        video = encoders.Latents(pipelines.causal_vae("AutoencoderKLWan"), tiling=True, precision="bf16")
        prepared = video._prepare(Environment(CPU))
        assert advice_for_encoding(prepared).startswith("Try a smaller size (--size), fewer frames (--frames) or a")
        assert advice_for_opening(prepared) == "Try a device with more memory."

    def test_a_worker_that_is_killed_gets_advice(self, src, cache):
        fill(src, 1)
        dying = encoders.Function("dying", lambda image: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(EncoderError, match=r"try fewer --workers, a smaller --batch-size or a smaller size"):
            prebake.build(src, cache, encoders=dying, device="cpu,cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_on_a_card_with_a_cap_the_model_is_offloaded_and_gives_the_same_bits(src, cache, tmp_path, caplog, quantize):
    fill(src, 4)
    model = llama(64, hidden_size=1024, intermediate_size=4096).bfloat16()  # 1.6 GB, or 0.46 GB as NF4
    encoder = text(model, precision="bf16", quantize=quantize)
    prebake.build(src, tmp_path / "plain", encoders=encoder, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    cap = torch.cuda.memory_reserved() + (300 << 20)
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.get_device_properties("cuda").total_memory)
    try:
        with pytest.raises(EncoderError, match=r"does not fit on cuda.*--offload.*--text-device cpu"):
            prebake.build(src, cache, encoders=replace(encoder, offload=False), device="cuda")
        prebake.build(src, cache, encoders=encoder, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "so it is offloaded" in caplog.text
    assert_same(rows(cache), rows(tmp_path / "plain"))
    assert model.device == CPU


@pytest.mark.cuda
def test_under_a_third_of_the_weights_are_on_a_card_at_once():
    model = llama(24, hidden_size=1024, intermediate_size=4096)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    encoded(text(model, offload=True, device="cuda"))
    assert torch.cuda.max_memory_allocated() - before < 4 * model.num_parameters() / 3


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["int8", "nf4"])
def test_a_card_quantises_as_the_cpu_does(method):
    weight, card = torch.randn(512, 1000), torch.device("cuda")
    found = quantising.quantise(weight, method, card, card).expanded(card, torch.float32)
    assert_same(found.cpu(), roundtrip(weight, method))
