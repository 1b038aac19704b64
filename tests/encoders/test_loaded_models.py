"""Models as training scripts hold them: compiled, wrapped and quantised."""

import copy

import pytest
import torch
import transformers
from support import models
from support.files import ROOT, assert_same, fill, importing_from, python, reasons, rows

import prebake
from prebake import encoders
from prebake.encoders.models.weights import borrowed

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("wrap", [lambda model: torch.compile(model, backend="eager"), torch.nn.DataParallel])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_wrapped_model_is_the_model_inside(src, cache, saved, wrap):
    def wanted(wrap):
        text = transformers.T5EncoderModel.from_pretrained(saved / "t5")
        pipeline = models.stable_diffusion()
        pipeline.vae, pipeline.text_encoder = wrap(pipeline.vae), wrap(pipeline.text_encoder)
        features = encoders.Features(wrap(models.vision("dinov2")))
        return [encoders.from_pipeline(pipeline), encoders.Text(wrap(text), name="t5"), features]

    fill(src, 2, (32, 32))
    plain = prebake.build(src, cache, encoders=wanted(lambda model: model))
    wrapped = prebake.build(src, cache, encoders=wanted(wrap))
    assert (wrapped.snapshot, sum(wrapped.encoded.values())) == (plain.snapshot, 0)


class ScaledFp8(torch.nn.Module):
    """Like transformers' FP8Linear, it applies its scale only to weights that are still of one byte."""

    def __init__(self, layer, hold):
        super().__init__()
        scale = layer.weight.abs().max() / 448
        self.weight = hold((layer.weight / scale).to(torch.float8_e4m3fn))
        self.scale = float(scale)

    def forward(self, x):
        return x @ (self.weight.float() * self.scale if self.weight.itemsize == 1 else self.weight).to(x.dtype).T


def text(model, **options):
    return encoders.Text(model, models.word_tokenizer(), dtype="fp32", **options)


def direct(model, caption="photo 1"):
    return model(**models.word_tokenizer()(caption, return_tensors="pt", return_token_type_ids=False))[0][0].float()


@pytest.mark.parametrize("precision", ["auto", "bf16"])
@pytest.mark.parametrize("hold", [torch.nn.Parameter, torch.nn.Buffer])
def test_fp8_layers_keep_their_scales_whatever_precision_is_asked_for(src, cache, precision, hold):
    model = models.t5()
    for block in model.encoder.block:
        block.layer[0].SelfAttention.v = ScaledFp8(block.layer[0].SelfAttention.v, hold)
    fill(src, 2)
    report = prebake.build(src, cache, encoders=text(model, precision=precision))
    torch.testing.assert_close(rows(cache)["001.png"]["text"], direct(model))
    assert ("runs in its own fp32" in reasons(report.warnings, "text")) == (precision == "bf16")


def test_transformers_own_fp8_layer_is_left_alone():
    from transformers.integrations.finegrained_fp8 import FP8Linear

    layer = FP8Linear(128, 128, block_size=(128, 128))
    with borrowed(layer, CPU, torch.bfloat16):
        assert (layer.weight.dtype, layer.weight_scale_inv.dtype) == (torch.float8_e4m3fn, torch.float32)


def test_bare_fp8_weights_are_widened(src, cache):
    fill(src, 2)
    model = models.t5().to(torch.float8_e4m3fn)
    prebake.build(src, cache, encoders=text(model))
    torch.testing.assert_close(rows(cache)["001.png"]["text"], direct(copy.deepcopy(model).float()))


def test_a_vae_with_layerwise_casting_gives_its_own_values(src, tmp_path):
    fill(src, 1)
    cast = models.vae()
    cast.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    widened = models.vae()
    widened.load_state_dict({name: each.float() for name, each in cast.state_dict().items()})
    prebake.build(src, tmp_path / "cast", encoders=encoders.Latents(cast, precision="bf16"))
    prebake.build(src, tmp_path / "widened", encoders=encoders.Latents(widened))
    assert_same(rows(tmp_path / "cast"), rows(tmp_path / "widened"), atol=2e-3, rtol=2e-3)


_QUANTISED_BUILDS = """
import sys, torch, transformers, prebake
from torchao.quantization import Int8WeightOnlyConfig, quantize_

source, work, folder = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

def load(**options):
    config = {"quantization_config": transformers.BitsAndBytesConfig(**options), "device_map": "cpu"} if options else {}
    return transformers.T5EncoderModel.from_pretrained(folder, **config)

def direct(model):
    with torch.no_grad():
        return model(tokenizer("photo 1", return_tensors="pt").input_ids)[0][0]

def check(label, model, cache):
    report = prebake.build(source, f"{work}/{cache}", encoders=prebake.encoders.Text(model, tokenizer), device="cpu")
    near = torch.cosine_similarity(prebake.open(f"{work}/{cache}")[1]["text"].float(), direct(load())).min() > 0.97
    print(label, report.encoded["text"], bool(near))

quantised = {"nf4": load(load_in_4bit=True, bnb_4bit_quant_type="nf4"), "int8": load(load_in_8bit=True), "ao": load()}
quantize_(quantised["ao"], Int8WeightOnlyConfig())
quantised["nf4"].save_pretrained(f"{work}/saved")
check("folder", f"{work}/saved", "folder")
for name, model in quantised.items():
    for cache in (name, f"second-{name}", name):
        check(name, model, cache)
    assert torch.cosine_similarity(direct(model), direct(load())).min() > 0.97
"""


def test_bitsandbytes_and_torchao_models_survive_builds(src, tmp_path):
    quantisers = ROOT / ".venv" / "quantisers"
    if not quantisers.is_dir():
        pytest.skip("needs the quantisers that make installs")
    fill(src, 2)
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=32, d_ff=128, num_layers=2, num_heads=2)
    model = models.seeded(lambda: transformers.T5EncoderModel(config))
    folder = models.save(tmp_path / "t5", model, models.word_tokenizer())
    environment = importing_from(quantisers) | {"HF_HUB_OFFLINE": "1"}
    expected = [f"{name} {count} True" for name in ("nf4", "int8", "ao") for count in (3, 3, 0)]
    assert python(_QUANTISED_BUILDS, src, tmp_path, folder, env=environment).splitlines() == [
        "folder 3 True",
        *expected,
    ]
