"""Every file that loading reads counts, and a tokenizer gives the tokens of its tokenizer.json."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import models, pipelines, versions
from support.files import assert_same, fill, put, rows, settle
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

import prebake
from prebake import InputError, encoders
from prebake.encoders.models import loading
from prebake.encoders.models import tokenizer as tokenizers
from prebake.encoders.pipelines.components import Components

CAPTION = "a cat in a garden"


def settled_build(src, cache, encoder):
    settle()
    return prebake.build(src, cache, encoders=encoder)


def test_an_adapter_beside_the_weights_counts(src, cache, saved, tmp_path):
    def adapt(seed, alpha):
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q", "v"], init_lora_weights=False)
        models.seeded(lambda: peft.get_peft_model(models.t5(), config), seed).save_pretrained(folder)

    pytest.importorskip("transformers", minversion="5.7")  # before that, it cannot report on loading an adapter
    fill(src, 2)
    folder = shutil.copytree(saved / "t5", tmp_path / "t5")
    settled_build(src, cache, encoders.Text(folder))
    for seed, alpha in [(0, 2), (1, 2), (1, 8)]:
        adapt(seed, alpha)
        assert settled_build(src, cache, encoders.Text(folder)).reasons == {"text": {"weights changed": 3}}


@pytest.mark.parametrize("pointer", ["index", "config"])
def test_weights_that_another_file_points_to_count_however_large(src, cache, saved, tmp_path, monkeypatch, pointer):
    monkeypatch.setattr("prebake.encoders.models.finding._LARGEST_SETTINGS", 20_000)
    fill(src, 2)
    folder = shutil.copytree(saved / "t5", tmp_path / "t5")
    weights = load_file(folder / "model.safetensors")
    if pointer == "index":
        (folder / "model.safetensors").unlink()
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "odd.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "odd.safetensors"}))
    for factor in (1, 2):
        save_file({name: each * factor for name, each in weights.items()}, folder / "odd.safetensors")
        report = settled_build(src, cache, encoders.Text(folder))
    assert report.reasons == {"text": {"weights changed": 3}}


def test_a_tokenizer_file_of_any_name_counts_and_a_stray_file_costs_nothing(src, cache, saved, tmp_path):
    fill(src, 2)
    folder = shutil.copytree(saved / "t5", tmp_path / "t5")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["fast_tokenizer_files"] = ["tokenizer.4.0.json"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for template in ("$A </s>", "<s> $A"):
        models.word_tokenizer(template=template).backend_tokenizer.save(str(folder / "tokenizer.4.0.json"))
        report = settled_build(src, cache, encoders.Text(folder))
    assert report.reasons == {"text": {"tokenizer changed": 3}}
    (folder / "notes.txt").write_text("trained on Tuesday")
    assert settled_build(src, cache, encoders.Text(folder)).encoded == {"text": 0}


def test_an_upgrade_is_told_by_the_installed_versions():
    expected = {library.__name__: library.__version__ for library in (transformers, peft)}
    assert loading._library_versions().items() >= expected.items()
    assert {"torch", "tokenizers", "diffusers"} <= loading._library_versions().keys()


def test_the_memo_does_not_hide_what_an_upgrade_does_to_a_tokenizer(src, cache, saved, monkeypatch):
    fill(src, 2)
    settled_build(src, cache, encoders.Text(saved / "t5"))
    monkeypatch.setattr("prebake.encoders.models.loading._library_versions", lambda: {"transformers": "99"})
    other = models.word_tokenizer(template="<s> $A")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: other)
    assert prebake.build(src, cache, encoders=encoders.Text(saved / "t5")).reasons == {"text": {"tokenizer changed": 3}}


def mislabelled(folder, **settings):
    """A byte-level tokenizer whose config calls it Llama's, as HunyuanVideo's and FLUX.2's do."""
    backend = Tokenizer(BPE(ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=64, special_tokens=["<pad>", "<s>"], show_progress=False)
    backend.train_from_iterator([CAPTION, "the red dog"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizerFast", "pad_token": "<pad>", "bos_token": "<s>", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return backend


@pytest.mark.parametrize(
    ("kind", "side"), [("LlamaTokenizerFast", "right"), ("LlamaTokenizerFast", "left"), ("PixtralProcessor", "left")]
)
def test_a_mislabelled_tokenizer_keeps_its_spaces_and_its_padding(tmp_path, kind, side):
    truth = mislabelled(tmp_path / "tokenizer", padding_side=side)
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "P", "tokenizer": ["transformers", kind]}))
    loaded = Components(tmp_path).model("tokenizer").take()
    assert (loaded(CAPTION)["input_ids"], loaded.padding_side) == (truth.encode(CAPTION).ids, side)


def test_a_loaded_processor_is_mended_in_a_copy(tmp_path):
    truth = mislabelled(tmp_path / "tokenizer")
    faulty = transformers.LlamaTokenizer.from_pretrained(tmp_path, subfolder="tokenizer")
    processor = transformers.LlavaProcessor(versions.image_processor("CLIP")(), faulty, image_token="<pad>")
    assert tokenizers.tokenizer_model(processor).take().tokenizer(CAPTION)["input_ids"] == truth.encode(CAPTION).ids
    assert processor.tokenizer is faulty


def test_one_that_was_saved_after_losing_its_rules_is_refused(tmp_path):
    mislabelled(tmp_path / "first")
    transformers.LlamaTokenizer.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "saved")
    with pytest.raises(InputError, match="drops every space"):
        tokenizers.tokenizer_model(tmp_path / "saved").take()


def test_hunyuans_text_is_mended_and_a_cache_with_the_fault_is_encoded_again(src, cache, tmp_path, monkeypatch):
    put(src / "a.png", 0, caption=CAPTION)
    torch.manual_seed(0)
    pipeline = pipelines.hunyuan()
    folder = models.save(tmp_path / "hunyuan", pipeline)
    truth = mislabelled(folder / "tokenizer", padding_side="right")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"tokenizer": ["transformers", "LlamaTokenizerFast"]}))

    def text(given):
        template = {"template": "{}", "crop_start": 0}
        return encoders.from_pipeline(given, precision="fp32", dtype="fp32", prompt_template=template)[1]

    with monkeypatch.context() as patch:
        patch.setattr(tokenizers, "_mended", lambda given: given)
        patch.setattr("prebake.encoders.models.loading._library_versions", lambda: {"transformers": "0"})
        settled_build(src, cache, text(folder))
    assert prebake.build(src, cache, encoders=text(folder)).reasons == {"text": {"tokenizer changed": 2}}
    with torch.no_grad():
        states = pipeline.text_encoder.eval()(torch.tensor([truth.encode(CAPTION).ids]), output_hidden_states=True)
    torch.testing.assert_close(rows(cache)["a.png"]["text"], states.hidden_states[-3][0])
    pipeline.tokenizer = transformers.LlamaTokenizer.from_pretrained(folder / "tokenizer")
    prebake.build(src, tmp_path / "loaded", encoders=text(pipeline))
    assert_same(rows(tmp_path / "loaded"), rows(cache))
