"""Each edit family's denoiser gets from a loaded batch what its own pipeline would give it."""

import functools
import json
import shutil

import diffusers
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from support import checkpoints, edit_pipelines
from support.files import assert_same, cli, put, reasons, rows
from support.whole_pipelines import smooth

import prebake
from prebake import InputError, Loader, encoders, sources
from prebake.maintenance.reencode import reencode
from prebake.media import references

CAPTION = "the red cat sits on a mat"
# The last is above a megapixel, which FLUX.2 shrinks.
REFERENCES = {
    "kontext": [(203, 131)],
    "flux2": [(203, 131), (1000, 1111)],
    "klein": [(70, 99), (203, 131), (64, 64)],
    "qwen-image-edit": [(131, 203)],
    "qwen-image-edit-plus": [(203, 131), (90, 170)],
}
SMALL = {"size": 32, "reference_size": "target"}
make = functools.cache(edit_pipelines.make)


class Called(Exception):
    pass


def first_call(pipeline, **options):
    """The arguments with which generation first calls the denoiser."""

    def stop(module, arguments, keywords):
        raise Called(keywords)

    with pipeline.transformer.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(Called) as called:
        pipeline(num_inference_steps=2, **options)
    return called.value.args[0]


def tokens(latents, family):
    """FLUX.2's are stored folded already."""
    folded = latents if family in ("flux2", "klein") else torch.pixel_unshuffle(latents, 2)
    return folded.flatten(2).transpose(1, 2)


def lay_out(root, *sizes_by_row):
    for row, sizes in enumerate(sizes_by_row):
        put(root / "targets" / f"{row}.png", row, caption=CAPTION + " and a dog" * row)
        for number, size in enumerate(sizes):
            put(root / "inputs" / f"{row}_{number}.png", smooth(10 * row + number, size))
    return sources.Folder(root / "targets", references=root / "inputs")


def lighten(encoder):
    """Removes a VAE's attention and residual blocks, which take seconds for a megapixel. Its downsampling stays."""
    encoder.mid_block.attentions[0] = None
    if isinstance(encoder, diffusers.models.autoencoders.vae.Encoder):
        for stage in encoder.down_blocks:
            del stage.resnets[:]
    else:
        encoder.down_blocks = torch.nn.ModuleList(block for block in encoder.down_blocks if hasattr(block, "resample"))


@pytest.mark.parametrize("family", REFERENCES)
def test_the_denoiser_gets_what_its_pipeline_would_give_it(family, tmp_path, cache):
    pipeline, sizes = edit_pipelines.make(family), REFERENCES[family]
    lighten(pipeline.vae.encoder)
    wanted = encoders.from_pipeline(pipeline, dtype="fp32")
    prebake.build(lay_out(tmp_path, sizes), cache, encoders=wanted, size=64)
    pictures = [smooth(number, size) for number, size in enumerate(sizes)]
    options = {"image": pictures if len(pictures) > 1 else pictures[0], "height": 64, "width": 64}
    if family == "kontext":
        options["max_area"] = 64 * 64
    is_qwen = family.startswith("qwen")

    for dropout, caption in ((0, CAPTION), (1, "")):
        (batch,) = Loader(prebake.open(cache), 1, caption_dropout=dropout)
        assert batch["caption"] == [caption]
        target = tokens(batch["latents"], family)
        given = batch["latents"] if family in ("flux2", "klein") else target
        with edit_pipelines.give_pictures_their_positions(pipeline.text_encoder) if is_qwen else torch.no_grad():
            theirs = first_call(pipeline, prompt=caption, latents=given, **options)

        of_references = [batch[f"reference_{number}_latents"] for number in range(len(sizes))]
        ours = {
            "hidden_states": torch.cat([target, *(tokens(own, family) for own in of_references)], dim=1),
            "encoder_hidden_states": batch["text"],
        }
        if family == "kontext":
            ours["pooled_projections"] = batch["text_pooled"]
        if is_qwen:
            shapes = [(1, own.shape[2] // 2, own.shape[3] // 2) for own in (batch["latents"], *of_references)]
            assert theirs["img_shapes"] == [shapes]
            assert batch["text_mask"].all()
        else:  # the ids end with the last reference's last row and column
            fold = 2 if family == "kontext" else 1
            assert theirs["img_ids"].flatten(0, -2)[-1, 1:3].tolist() == [
                side // fold - 1 for side in of_references[-1].shape[2:]
            ]
        assert_same(ours, {name: theirs[name] for name in ours}, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_same(pipeline.transformer(**theirs | ours)[0], pipeline.transformer(**theirs)[0], atol=1e-3, rtol=1e-3)


def test_qwens_text_is_not_what_diffusers_gives_without_the_pictures_positions(tmp_path, cache):
    pipeline = make("qwen-image-edit")
    with torch.no_grad():  # first, since transformers 5.3 would use positions left over from an earlier call
        plain, _ = pipeline.encode_prompt(CAPTION, smooth(0, (64, 64)))
    prebake.build(
        lay_out(tmp_path, [(64, 64)]),
        cache,
        encoders=encoders.from_pipeline(pipeline, dtype="fp32"),
        size=64,
        reference_size="own",
    )
    with torch.no_grad(), edit_pipelines.give_pictures_their_positions(pipeline.text_encoder):
        placed, _ = pipeline.encode_prompt(CAPTION, smooth(0, (64, 64)))
    text = prebake.open(cache)[0]["text"]
    assert_same(text, placed[0], atol=1e-4, rtol=1e-4)
    assert (text - plain[0]).abs().max() > 0.01


@pytest.mark.parametrize(
    "size", [(64, 64), (640, 427), (333, 1000), (1031, 1049), (4000, 3000), (79, 630), (1295, 1000)]
)
def test_each_familys_sizes_are_its_pipelines(size):
    picture, area = Image.new("RGB", size), 1024 * 1024
    shrunk = make("flux2").image_processor._resize_if_exceeds_area(picture, area).size
    assert references.flux2(size, 16)[:2] == (shrunk, tuple(side // 16 * 16 for side in shrunk))
    edit_plus = diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus
    assert references.qwen_edit(size, 16).target == edit_plus.calculate_dimensions(area, size[0] / size[1])
    height, width = make("kontext").image_processor.get_default_height_width(picture)
    preferred = diffusers.pipelines.flux.pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS
    assert references.kontext(size, 16).target == min(preferred, key=lambda own: abs(own[0] / own[1] - width / height))


class TestTextThatSeesReferences:
    @pytest.fixture
    def build(self, cache):
        wanted = encoders.from_pipeline(make("qwen-image-edit-plus"), dtype="fp32")
        return lambda source, to=cache, **options: prebake.build(source, to, encoders=wanted, **SMALL | options)

    def test_its_key_covers_the_pictures_and_no_other_rows(self, build, tmp_path):
        source = lay_out(tmp_path, [(64, 64)], [(64, 64)])
        assert build(source).encoded["text"] == 4  # each row's caption, and its empty one
        put(tmp_path / "inputs" / "1_0.png", 77)
        report = build(source)
        assert report.reasons["text"] == {"reference_0 changed": 2}
        put(tmp_path / "inputs" / "1_1.png", 78)
        assert build(source).encoded == {"latents": 0, "reference_0_latents": 0, "reference_1_latents": 1, "text": 2}

    def test_a_row_in_a_batch_is_as_it_is_alone_and_dropout_keeps_its_own_pictures(self, build, tmp_path, cache):
        source = lay_out(tmp_path, *[[(64, 48), (48, 64)]] * 3)
        build(source, flip=True)
        build(source, tmp_path / "alone", flip=True, batch_size=1)
        assert_same(rows(cache), rows(tmp_path / "alone"), atol=1e-4, rtol=1e-4)
        loader = Loader(prebake.open(cache), 3, caption_dropout=1, columns=["id", "flipped", "text"])
        texts = {}
        for batch in (batch for _ in range(12) for batch in loader):
            texts |= dict(zip(zip(batch["id"], batch["flipped"].tolist(), strict=True), batch["text"], strict=True))
        assert len({text.numpy().tobytes() for text in texts.values()}) == len(texts) == 6

    def test_a_caption_may_spell_the_pictures_token(self, build, tmp_path):
        source = lay_out(tmp_path, [(64, 64)])
        (tmp_path / "targets" / "0.txt").write_text("a <|image_pad|> cat {0}")
        assert build(source).rows == 1

    def test_prompts_have_no_pictures_and_are_refused(self, build, tmp_path):
        with pytest.raises(InputError, match="held out"):
            build(lay_out(tmp_path, [(64, 64)]), prompts=["a cat"])

    def test_offloading_and_quantising_reach_the_vision_tower(self, tmp_path):
        source, texts = lay_out(tmp_path, [(64, 64)]), {}
        for name, options in {"plain": {}, "offloaded": {"offload": True}, "int8": {"quantize": "int8"}}.items():
            wanted = encoders.from_pipeline(make("qwen-image-edit"), dtype="fp32", **options)
            prebake.build(source, tmp_path / name, encoders=wanted, **SMALL)
            texts[name] = prebake.open(tmp_path / name)[0]["text"]
        assert_same(texts["offloaded"], texts["plain"])
        assert 0 < (texts["int8"] - texts["plain"]).norm() / texts["plain"].norm() < 0.2


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("edit")
    for family in ("kontext", "qwen-image-edit-plus"):
        make(family).save_pretrained(root / family)
    return root


@pytest.mark.parametrize("family", ["kontext", "qwen-image-edit-plus"])
def test_a_folder_gives_what_the_loaded_pipeline_gives_and_can_be_proved(family, folders, tmp_path, cache):
    source = lay_out(tmp_path, [(64, 48)], [(48, 64)])
    flags = ["--references", tmp_path / "inputs", "--size", 32, "--reference-size", "target", "--precision", "fp32"]
    assert cli("build", tmp_path / "targets", cache, "--model", folders / family, *flags).exit_code == 0
    prebake.build(source, tmp_path / "loaded", encoders=encoders.from_pipeline(make(family)), **SMALL)
    assert_same(rows(cache), rows(tmp_path / "loaded"), atol=5e-3, rtol=5e-3)
    assert {found.encoder: found.result for found in reencode(cache, 2)} == dict.fromkeys(
        ["latents", "reference_0_latents", "text"], "agrees"
    )


def test_a_checkpoint_that_looks_like_fluxs_is_kontexts_if_that_is_named(folders, tmp_path, cache, caplog):
    source, config = lay_out(tmp_path, [(64, 48)], []), folders / "kontext"
    file = checkpoints.write(tmp_path / "kontext.safetensors", checkpoints.whole("flux", make("kontext")))
    options = {"max_rejected": 1, **SMALL}
    prebake.build(source, cache, encoders=encoders.from_pipeline(config), **options)
    report = prebake.build(
        source, cache, encoders=encoders.from_pipeline(file, config=config, family="kontext"), **options
    )
    assert (report.rows, sum(report.encoded.values())) == (1, 0)
    assert prebake.build(source, cache, encoders=encoders.from_pipeline(file, config=config), **options).rows == 2
    assert "flux takes no references" in caplog.text


def test_references_of_the_familys_own_size_can_be_proved(tmp_path, cache):
    make("klein").save_pretrained(tmp_path / "model")
    prebake.build(lay_out(tmp_path, [(100, 70)]), cache, encoders=encoders.from_pipeline(tmp_path / "model"), size=32)
    assert [found.result for found in reencode(cache, 1)] == ["agrees"] * 3


@pytest.mark.parametrize("kind", ["plain", "fp8", "blind"])
def test_qwens_text_encoder_in_one_file_needs_its_vision_tower(kind, folders, tmp_path, cache):
    pipeline, source = make("qwen-image-edit-plus"), lay_out(tmp_path, [(64, 64)])
    weights = {name: weight.clone() for name, weight in pipeline.text_encoder.state_dict().items()}
    if kind == "fp8":
        name = "model.language_model.layers.0.mlp.up_proj"
        weights[f"{name}.weight"] = (weights[f"{name}.weight"] * 4).to(torch.float8_e4m3fn)
        weights |= {f"{name}.scale_weight": torch.tensor(0.25), "scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    save_file(
        {name: own for name, own in weights.items() if kind != "blind" or "visual" not in name},
        tmp_path / "te.safetensors",
    )
    config = folders / "qwen-image-edit-plus"
    wanted = encoders.from_files(
        "qwen-image-edit-plus", text=tmp_path / "te.safetensors", config=config, precision="fp32"
    )
    if kind == "blind":
        with pytest.raises(InputError, match=r"lacks weights.*visual"):
            prebake.build(source, cache, encoders=wanted, **SMALL)
        return
    prebake.build(source, cache, encoders=wanted, **SMALL)
    prebake.build(source, tmp_path / "loaded", encoders=encoders.from_pipeline(pipeline), **SMALL)
    ours, theirs = (prebake.open(path)[0]["text"].float() for path in (cache, tmp_path / "loaded"))
    assert (ours - theirs).norm() / theirs.norm() < (0.1 if kind == "fp8" else 1e-3)


class TestWhatAFamilyTakes:
    def test_rows_that_do_not_fit_are_named_and_the_rest_are_built(self, tmp_path, cache):
        source = lay_out(tmp_path, [(64, 64)], [], [(64, 64)] * 2)
        report = prebake.build(source, cache, encoders=encoders.from_pipeline(make("kontext")), max_rejected=1, **SMALL)
        assert report.rejected == [
            ("1.png", "it has no reference, and kontext needs one"),
            ("2.png", "it has 2 references, and kontext takes 1"),
        ]
        assert [name for name in prebake.open(cache).columns if "reference" in name] == ["reference_0_latents"]

    def test_flux2_takes_none_too_but_no_tiny_one(self, tmp_path, cache):
        source = lay_out(tmp_path, [(64, 80)], [], [(40, 64)])
        report = prebake.build(source, cache, encoders=encoders.from_pipeline(make("klein")), size=32, max_rejected=1)
        assert "under 64 pixels" in reasons(report.rejected, "2.png")
        assert reasons(report.warnings, "1.png") == "it has no reference in inputs/"
        assert {id: "reference_0_latents" in row for id, row in rows(cache).items()} == {"0.png": True, "1.png": False}

    @pytest.mark.parametrize("family", ["kontext", "qwen-image-edit"])
    def test_an_edit_model_without_any_is_refused(self, family, tmp_path, cache):
        lay_out(tmp_path, [])
        with pytest.raises(InputError, match=f"{family} edits pictures.*--references"):
            prebake.build(tmp_path / "targets", cache, encoders=encoders.from_pipeline(make(family)), size=32)

    @pytest.mark.parametrize(
        ("family", "column", "stored"),
        [
            ("kontext", "control_path", "reference_0_latents"),
            ("kontext", "edit_image", "reference_0_latents"),
            ("klein", "edit_image", "reference_0_latents"),
            ("klein", "control_path_0", "reference_0_latents"),
            ("klein", "control_path", "control_latents"),  # as in the first release
        ],
    )
    def test_a_tables_second_picture_is_a_reference_if_the_model_says_so(
        self, family, column, stored, src, cache, tmp_path
    ):
        put(src / "a.png", 0)
        put(src / "b.png", 1)
        (src / "metadata.jsonl").write_text(json.dumps({"file_name": "a.png", column: "b.png", "prompt": "a cat"}))
        make(family).save_pretrained(tmp_path / "model")
        sizing = ["--reference-size", "own"] if stored != "control_latents" else []
        assert (
            cli("build", src, cache, "--model", tmp_path / "model", "--no-text", "--size", 64, *sizing).exit_code == 0
        )
        (row,) = prebake.open(cache)
        assert {name for name in row if name.endswith("_latents")} == {stored}

    def test_kontext_shares_its_text_and_its_targets_with_flux(self, folders, tmp_path, cache):
        source = lay_out(tmp_path, [(64, 64)])
        prebake.build(source.path, cache, encoders=encoders.from_pipeline(folders / "kontext", family="flux"), size=32)
        report = prebake.build(source, cache, encoders=encoders.from_pipeline(folders / "kontext"), **SMALL)
        assert report.encoded == {"latents": 0, "reference_0_latents": 1, "text": 0}

    def test_a_plain_family_says_that_it_takes_none(self, folders, tmp_path, cache, caplog):
        wanted = encoders.from_pipeline(folders / "qwen-image-edit-plus", family="qwen-image", text=False)
        prebake.build(lay_out(tmp_path, [(64, 64)]), cache, encoders=wanted, size=32)
        assert "qwen-image takes no references" in caplog.text


def test_the_published_tokenizer_and_processor_give_the_pipelines_text(shared, tmp_path, cache):
    published = shared / "published" / "qwen-image"
    tokenizer = transformers.AutoTokenizer.from_pretrained(published / "tokenizer")
    pipeline = edit_pipelines.make("qwen-image-edit-plus", tokenizer=tokenizer)
    pipeline.save_pretrained(tmp_path / "model")
    shutil.copytree(published / "processor", tmp_path / "model" / "processor", dirs_exist_ok=True)
    wanted = encoders.from_pipeline(tmp_path / "model", precision="fp32", dtype="fp32")
    prebake.build(lay_out(tmp_path, [(384, 384)]), cache, encoders=wanted, size=32, reference_size="own")
    with torch.no_grad(), edit_pipelines.give_pictures_their_positions(pipeline.text_encoder):
        theirs, _ = pipeline.encode_prompt(CAPTION, [smooth(0, (384, 384))])
    around = tokenizer(f"Picture 1: <|vision_start|><|vision_end|>{CAPTION}<|im_end|>\n<|im_start|>assistant\n")
    assert theirs.shape[1] == 196 + len(around["input_ids"])
    assert_same(prebake.open(cache)[0]["text"], theirs[0], atol=1e-4, rtol=1e-4)
