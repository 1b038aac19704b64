"""What an export makes of the things that caches hold, what it refuses, and how it keeps its folder."""

import errno
import json
import os
import re
import shlex
import shutil

import fsspec
import numpy as np
import pytest
import torch
from support import exports, models, pipelines
from support.exports import config_of, items_by_caption
from support.files import assert_same, cli, fill, noise, planes, put, shards, tree
from support.functions import colour, letters
from support.windows import strict_files

import prebake
from prebake import CorruptCacheError, InputError, encoders, sources
from prebake.compat.exporters import _folder, export_cache

TRAINERS = pytest.mark.parametrize("to", ["musubi", "sd-scripts"])


@pytest.fixture(scope="module")
def made():
    """A pipeline for each trainer, and SD's."""
    return {"musubi": pipelines.make("qwen"), "sd-scripts": pipelines.make("sdxl"), "sd": models.stable_diffusion()}


def build(pipeline, source, cache, more=(), model=None, **options):
    wanted = [*encoders.from_pipeline(pipeline, **{"precision": "fp32"} | (model or {})), *more]
    prebake.build(source, cache, encoders=wanted, device="cpu", **{"size": 32} | options)
    return cache


@pytest.fixture(scope="module")
def built(made, tmp_path_factory):
    """For each trainer, a cache of three pictures. Tests must not change them."""
    root = tmp_path_factory.mktemp("built")
    fill(root / "photos", 3, (32, 32))
    return {to: build(made[to], root / "photos", root / to) for to in ("musubi", "sd-scripts")}


def changed(before, after):
    return {name for name in after if before.get(name) != after[name] and not name.startswith("prebake")}


def names(folder):
    return {name for name in tree(folder) if not name.startswith("prebake")}


def relative(folder, *paths):
    return {str(path.relative_to(folder)) for path in paths}


def says(lines, *words):
    return any(all(word in line for word in words) for line in lines)


# Keeping the folder


@TRAINERS
def test_a_second_export_touches_nothing(built, out, to):
    first = export_cache(built[to], out, to=to)
    before = tree(out)

    second = export_cache(built[to], out, to=to)

    assert tree(out) == before
    assert (first.kept, second.written, second.kept, second.removed) == (0, 0, first.written, 0)


@TRAINERS
def test_only_what_changed_is_written_and_a_removed_row_goes(made, src, cache, out, to):
    files = fill(src, 4, (32, 32))
    export_cache(build(made[to], src, cache), out, to=to)
    before, items = tree(out), items_by_caption(out, to)
    files[0].with_suffix(".txt").write_text("a dog")
    put(files[1], 9, (32, 32))
    files[2].unlink()

    report = export_cache(build(made[to], src, cache), out, to=to)

    rewritten = relative(out, items["photo 0"].text_path, items["photo 1"].latents_path)
    assert changed(before, tree(out)) == rewritten | ({"metadata.jsonl"} if to == "sd-scripts" else set())
    assert before.keys() - tree(out).keys() == relative(out, items["photo 2"].text_path, items["photo 2"].latents_path)
    assert report.removed == 2
    export_cache(cache, out.with_name("fresh"), to=to)
    fresh = items_by_caption(out.with_name("fresh"), to)
    assert fresh.keys() == {"a dog", "photo 1", "photo 3"}
    for caption, item in items_by_caption(out, to).items():
        assert_same([item.latents, item.text], [fresh[caption].latents, fresh[caption].text])


def test_lost_cut_and_altered_files_come_back(built, out):
    export_cache(built["musubi"], out, to="musubi")
    items = items_by_caption(out)
    lost, cut, altered = (item.latents_path for item in items.values())
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:50])
    altered.write_bytes(altered.read_bytes()[:-4] + b"1234")
    os.utime(altered, (1, 1))
    (out / "dataset.toml").write_bytes((out / "dataset.toml").read_bytes()[:160])

    assert export_cache(built["musubi"], out, to="musubi").written == 3

    assert len(names(out)) == 7
    for caption, item in items_by_caption(out).items():
        assert_same(item.latents, items[caption].latents)


def test_a_copy_of_the_folder_needs_only_a_new_config(built, out):
    export_cache(built["musubi"], out, to="musubi")
    moved = shutil.copytree(out, out.with_name("moved"), copy_function=shutil.copy)
    before = tree(moved)

    export_cache(built["musubi"], moved, to="musubi")

    assert changed(before, tree(moved)) == {"dataset.toml"}
    assert config_of(moved)["datasets"][0]["cache_directory"] == str(moved / "pictures")


def test_a_stop_at_any_step_leaves_nothing_stale_to_train_on_and_is_mended(built, out, tmp_path, monkeypatch):
    """The folder is copied before each change to it, which is what kill -9 would leave at that moment."""
    cache, moments = prebake.open(built["musubi"]), []
    first, second = cache.select([0, 1]), cache.select([1, 2])

    def copying(change):
        def step(*arguments):
            moments.append(shutil.copytree(out, tmp_path / f"moment {len(moments)}"))
            return change(*arguments)

        return step

    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(os, name, copying(getattr(os, name)))
        patch.setattr(_folder.ExportFolder, "delete", copying(_folder.ExportFolder.delete))
        export_cache(first, out, to="musubi")
        whole = [names(out)]
        export_cache(second, out, to="musubi")
        whole.append(names(out))

    assert len(moments) > 15
    for moment in moments:
        shutil.rmtree(out)
        moment.rename(out)
        if (out / "dataset.toml").exists():
            assert {name for name in names(out) if name.endswith(("safetensors", "toml"))} in whole
        export_cache(first, out, to="musubi")
        assert names(out) == whole[0]


def test_an_interrupted_export_keeps_its_work(built, out, monkeypatch):
    write = _folder.ExportFolder.write

    def interrupt(self, name, chunks):
        if name.startswith("pictures/002"):
            raise KeyboardInterrupt
        write(self, name, chunks)

    with monkeypatch.context() as patch:
        patch.setattr(_folder.ExportFolder, "write", interrupt)
        assert cli("export", built["musubi"], out, "--to", "musubi").exit_code == 130

    assert not (out / "dataset.toml").exists()
    report = export_cache(built["musubi"], out, to="musubi")
    assert (report.written, report.kept) == (2, 4)


@pytest.mark.parametrize(
    "name", ["notes.txt", ".hidden", "dataset.toml", "tmp/work", "pictures/a_0032x0032_qi.safetensors"]
)
def test_someone_elses_folder_is_refused_untouched(built, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    before = tree(out), sorted(out.rglob("*"))

    with pytest.raises(InputError, match="is not an export of prebake's"):
        export_cache(built["musubi"], out, to="musubi")

    assert (tree(out), sorted(out.rglob("*"))) == before


@TRAINERS
def test_foreign_files_stay_and_those_that_the_trainer_would_read_are_named(built, out, to, caplog):
    export_cache(built[to], out, to=to)
    stem = items_by_caption(out, to)["photo 0"].latents_path.name.partition("_")[0]
    read = out / "pictures" / ("old_0032x0032_qi.safetensors" if to == "musubi" else f"{stem}.npz")
    foreign = [read, out / "pictures/other_0032x0032_wan.safetensors", out / "notes.txt"]
    for path in foreign:
        path.write_text("mine")

    report = export_cache(prebake.open(built[to]).select([0]), out, to=to)

    assert report.removed == 4
    assert [path for path in foreign if path.name in caplog.text] == [read]
    assert [path.read_text() for path in foreign] == ["mine"] * 3


def test_a_foreign_file_is_not_replaced(built, out):
    export_cache(built["musubi"], out, to="musubi")
    path = items_by_caption(out)["photo 2"].latents_path
    export_cache(prebake.open(built["musubi"]).select([0]), out, to="musubi")
    path.write_text("mine")
    before = tree(out)

    with pytest.raises(InputError, match=path.name):
        export_cache(built["musubi"], out, to="musubi")

    assert (changed(before, tree(out)), tree(out).keys()) == (set(), before.keys())


@pytest.mark.parametrize("record", ['{"to": "mus', '{"to": "musubi", "files": {"../mine.npz": null}}'])
def test_a_record_that_cannot_be_trusted_removes_nothing(built, out, tmp_path, record):
    export_cache(built["musubi"], out, to="musubi")
    (tmp_path / "mine.npz").write_text("mine")
    (out / "prebake-export.json").write_text(record)
    before = tree(tmp_path)

    with pytest.raises(InputError, match="export to a new folder"):
        export_cache(built["musubi"], out, to="musubi")

    assert tree(tmp_path) == before


def test_other_folders_that_are_refused(built, out, tmp_path):
    export_cache(built["sd-scripts"], out, to="sd-scripts")
    before = tree(tmp_path)
    for folder, words in [
        (out, "holds an export to sd-scripts"),
        (out / "dataset.toml", "is a file"),
        (built["musubi"] / "out", "within the cache"),
        (tmp_path / "set [v2]", "finds no files"),
        (tmp_path / "two\nlines", "cannot hold"),
        ("s3://bucket/out", "cannot be a URL"),
    ]:
        with pytest.raises(InputError, match=words):
            export_cache(built["musubi"], folder, to="musubi")
    assert tree(tmp_path) == before


def test_edits_to_the_config_are_never_lost(built, out, caplog):
    cache, config = prebake.open(built["musubi"]), out / "dataset.toml"
    export_cache(cache, out, to="musubi")
    config.write_text(config.read_text().replace("batch_size = 1", "batch_size = 8"))

    export_cache(cache.repeat(2), out, to="musubi")

    assert (config_of(out)["general"], len(names(out))) == ({"batch_size": 8}, 7)
    edited = config.read_text().replace("num_repeats = 2", "num_repeats = 5")
    config.write_text(edited)

    export_cache(cache.repeat(2), out, to="musubi")

    (kept,) = out.glob("dataset.toml.edited-*")
    assert (kept.read_text(), config_of(out)["datasets"][0]["num_repeats"]) == (edited, 2)
    assert kept.name in caplog.text


def test_damage_in_the_cache_is_not_exported(built, cache, out):
    shutil.copytree(built["musubi"], cache)
    (shard,) = shards(cache, "text")
    content = bytearray(shard.read_bytes())
    content[-100:] = bytes(100)
    shard.write_bytes(content)

    with pytest.raises(CorruptCacheError, match="checksum"):
        export_cache(cache, out, to="musubi")

    assert not (out / "dataset.toml").exists()


# What caches hold


@TRAINERS
def test_repeats_of_a_view(built, out, to):
    view = prebake.open(built[to]).repeat([3, 1, 0]).select([0, 1, 1, 2])

    report = export_cache(view, out, to=to)

    assert {caption: item.repeats for caption, item in items_by_caption(out, to).items()} == {
        "photo 0": 3,
        "photo 1": 2,
    }
    assert says(report.gives_up, "repeat 0 times: 1")


def test_a_remote_cache(built, out):
    system = fsspec.filesystem("memory")
    system.put(str(built["musubi"]), "/exported-cache", recursive=True)
    try:
        export_cache("memory://exported-cache", out, to="musubi")
    finally:
        system.rm("/exported-cache", recursive=True)

    stored = prebake.open(built["musubi"])[1]["latents"]
    assert_same(items_by_caption(out)["photo 1"].latents, {"latents_1x4x4_float32": stored.float()[:, None]})


@TRAINERS
def test_any_id_and_any_caption(made, src, cache, out, to):
    ids = ["a.png", "A.png", "a.jpg", "a/b.png", "a-b.png", "猫.png", "犬.png", "x/con_te.png", "-rf *.png"]
    ids += [f"{start}/{'x' * 240}.png" for start in "yz"]
    captions = [f'photo {number} "猫" \\ {{a}}\n\x1b[2J\u2028\'' for number in range(len(ids))]
    for number, id in enumerate(ids):
        put(src / id, number, (32, 32))
    lines = [json.dumps({"file_name": id, "text": caption}) for id, caption in zip(ids, captions, strict=True)]
    (src / "metadata.jsonl").write_text("\n".join(lines))

    export_cache(build(made[to], src, cache), out, to=to)

    stored = prebake.open(cache).table["caption"].to_pylist()
    assert items_by_caption(out, to).keys() == set(stored)
    assert len(stored) == len(ids)
    files = os.listdir(out / "pictures")
    assert len({name.lower() for name in files}) == 2 * len(ids)
    assert all(re.fullmatch(r"\w[\w-]{,100}\.\w+", name, re.ASCII) for name in files)


def test_what_is_given_up_is_said(made, src, cache, out, built):
    for number in range(3):
        put(src / f"own/{number}.png", number, (48, 32), f"photo {number}\na cat")
    put(src / "regular/a.png", 5, (32, 32), "a dog")
    (src / "set.toml").write_text(
        "[general]\ncaption_extension = '.txt'\nenable_wildcard = true\n[[datasets]]\n"
        "[[datasets.subsets]]\nimage_dir = 'own'\n[[datasets.subsets]]\nimage_dir = 'regular'\nis_reg = true\n"
    )
    options = {"flip": True, "crops": 2, "val": 1, "seed": 1, "prompts": ["a cat"]}
    view = prebake.open(build(made["musubi"], src / "set.toml", cache, **options))

    report = export_cache(cache, out, to="musubi")

    items = items_by_caption(out)
    assert len(items) == len(view) == 3
    for row in view:
        assert_same(items[row["caption"]].latents["latents_1x4x4_float32"][:, 0], row["latents"].float())
        assert_same(items[row["caption"]].text["varlen_vl_embed_float16"], row["text"][row["text_mask"]])
    own = ["Flips", "first of its 2", "2 rows with several", "1 row, not exported", "1 regularisation", "prompts"]
    plain = export_cache(built["musubi"], out, to="musubi").gives_up
    assert [(says(report.gives_up, words), says(plain, words)) for words in own] == [(True, False)] * len(own)
    assert all(says(plain, words) for words in ("latents_std", "dropout", "Checksums", "second copy"))
    assert says(export_cache(prebake.open(cache, None), out, to="musubi").gives_up, "val split", "will be trained on")


def test_dropped_tags_are_named_with_the_command_that_brings_them_back(saved, src, cache, out):
    put(src / "a.png", 0, caption="cat, dog, red, big, mat")
    assert cli("build", src, cache, "--model", saved / "sd", "--size", 64, "--tag-dropout", 0.9).exit_code == 0
    assert says(export_cache(cache, out, to="sd-scripts").gives_up, "Dropped tags", "--reset tag-dropout")
    assert cli("update", cache, "--reset", "tag-dropout").exit_code == 0
    assert not says(export_cache(cache, out, to="sd-scripts").gives_up, "Dropped tags")
    assert list(items_by_caption(out, "sd-scripts")) == ["cat, dog, red, big, mat"]


def test_sd_scripts_gets_flips_masks_and_crops(made, src, cache, out):
    pixels, mask = noise(0, (64, 32)), np.zeros((32, 64), np.uint8)
    mask[:8] = 255
    put(src / "a.png", pixels, caption="a cat")
    put(src / "masks/a.png", mask)
    put(src / "b.png", 1, (32, 32), "a dog")
    build(made["sd-scripts"], src, cache, [encoders.Mask()], {"dtype": "float32"}, flip=True, crops=2)

    report = export_cache(cache, out, to="sd-scripts")

    items = items_by_caption(out, "sd-scripts")
    arrays = items["a cat"].latents
    left, top, right, _ = arrays["crop_ltrb"].tolist()
    assert left not in (0, 16, 32), "an off-centre crop tells left from right"
    assert (arrays["original_size"].tolist(), top, 32 - right) == ([64, 32], 0, 64 - 32 - left)
    crop = planes(pixels)[None, :, :, left : left + 32] / 127.5 - 1
    for key, picture in (("latents", crop), ("latents_flipped", crop.flip(-1))):
        z = made["sd-scripts"].vae.encode(picture).latent_dist.mean[0]
        assert_same(arrays[key], z.detach(), rtol=1e-3, atol=1e-4)
    assert_same(arrays["alpha_mask"], torch.from_numpy(mask[:, :32] / 255).half())
    assert items["a dog"].latents["alpha_mask"].eq(1).all()
    assert says(report.notes, "1 row with no mask", "b.png")
    assert not says(report.gives_up, "Flips")
    (subset,) = config_of(out)["datasets"][0]["subsets"]
    assert (subset["flip_aug"], subset["alpha_mask"]) == (True, True)

    export_cache(cache, out, to="sd-scripts", leave_out=["mask"])

    assert "alpha_mask" not in items_by_caption(out, "sd-scripts")["a cat"].latents
    assert "alpha_mask" not in config_of(out)["datasets"][0]["subsets"][0]


@pytest.mark.parametrize(
    ("to", "key", "dtype"),
    [("musubi", "varlen_vl_embed_bfloat16", torch.bfloat16), ("sd-scripts", "hidden_state1", torch.float32)],
)
def test_int8_and_bfloat16_at_several_sizes(made, src, cache, out, to, key, dtype):
    fill(src, 1, (64, 64))
    build(made[to], src, cache, model={"codec": "int8", "dtype": "bfloat16"}, size=prebake.Buckets([32, 64]))

    export_cache(cache, out, to=to)

    items = exports.musubi_items(out) if to == "musubi" else exports.sd_scripts_items(out)
    assert sorted(item.size for item in items) == [(32, 32), (64, 64)]
    for item in items:
        assert_same(item.text[key], prebake.open(cache)[0]["text"][:, :16].to(dtype))
    (dataset,) = config_of(out)["datasets"]
    assert (dataset["enable_bucket"], dataset["bucket_no_upscale"]) == (True, True)
    assert min(dataset["resolution"]) >= 64


def test_flux_gets_a_data_set_for_each_size_that_is_off_its_scripts_step(src, cache, out):
    fill(src, 1, (64, 64))
    build(pipelines.make("flux"), src, cache, model={"max_length": 8}, size=prebake.Buckets([32, 64]))

    export_cache(cache, out, to="sd-scripts")

    datasets = [(dataset["resolution"], dataset["enable_bucket"]) for dataset in config_of(out)["datasets"]]
    assert datasets == [([32, 32], False), ([64, 64], False)]
    assert [item.size for item in exports.sd_scripts_items(out)] == [(32, 32), (64, 64)]
    with pytest.raises(InputError, match=r"a cache of flux, .* --to sd-scripts"):
        export_cache(cache, out.with_name("other"), to="musubi")


def test_sd_is_told_how_its_captions_were_read(src, cache, out):
    pipeline = models.stable_diffusion()
    clip = models.clip_text(length=77, hidden_size=1024, num_hidden_layers=1)  # as wide as SD 2's
    pipeline.register_modules(text_encoder=clip, tokenizer=models.clip_tokenizer(77))
    put(src / "a.png", 0)
    (src / "metadata.jsonl").write_text(json.dumps({"file_name": "a.png", "text": "a cat\non a mat"}))
    build(pipeline, src, cache, model={"max_length": 150, "clip_skip": 1}, size=64)

    report = export_cache(cache, out, to="sd-scripts")

    assert report.flags[-5:] == ["--max_token_length", "150", "--v2", "--clip_skip", "2"]
    assert items_by_caption(out, "sd-scripts").keys() == {"a cat on a mat"}  # the trainer would read one line
    assert says(report.gives_up, "encodes this family's captions itself")


def test_long_sdxl_captions(src, cache, out):
    pipeline = pipelines.make("sdxl")
    pipeline.register_modules(**pipelines.clips("", "_2", projected=["_2"], length=77))
    fill(src, 1, (32, 32))

    report = export_cache(build(pipeline, src, cache, model={"max_length": 225}), out, to="sd-scripts")

    assert report.flags[-2:] == ["--max_token_length", "225"]
    assert len(exports.sd_scripts_items(out)[0].text["hidden_state2"]) == 227


def test_a_tiny_vaes_latents_come_back_from_the_trainers_scaling(made, src, cache, out):
    import diffusers

    tiny = models.seeded(lambda: diffusers.AutoencoderTiny(encoder_block_out_channels=(8,) * 4))
    fill(src, 1, (32, 32))

    export_cache(build(made["sd-scripts"], src, cache, model={"vae": tiny}), out, to="sd-scripts")

    (item,) = exports.sd_scripts_items(out)
    assert_same(item.latents["latents"] * 0.13025, prebake.open(cache)[0]["latents"].float(), rtol=1e-5, atol=0)


# Refusals


def test_a_column_with_no_place_is_refused_until_it_is_left_out(made, src, cache, out):
    fill(src, 1, (32, 32))
    put(src / "masks/000.png", noise(1, (32, 32))[..., 0] > 128)
    build(made["musubi"], src, cache, [encoders.Pixels(), encoders.Mask()])

    refused = cli("export", cache, out, "--to", "musubi")

    assert (refused.exit_code, out.exists()) == (1, False)
    flags = re.search(r"pixels, mask cannot be exported.* add (.*) \(", refused.stderr)[1].split()
    assert "left out: pixels, mask" in cli("export", cache, out, "--to", "musubi", *flags).stdout
    for name, words in (("pixel", "no column pixel to leave out"), ("text", "text cannot be left out")):
        with pytest.raises(InputError, match=words):
            export_cache(cache, out, to="musubi", leave_out=[name])


def supplied(made, src, cache):
    prebake.build(sources.Tensors({"latents": torch.ones(2, 4, 8, 8), "text": torch.ones(2, 7, 8)}), cache)


def only(*wanted):
    return lambda made, src, cache: prebake.build(src, cache, encoders=list(wanted), size=32, device="cpu")


def of(family, **options):
    def make(made, src, cache):
        build(made[family] if family in made else pipelines.make(family), src, cache, **options)

    return make


def flux_with_references(made, src, cache):
    for number in range(2):
        put(src.with_name("before") / f"000_{number}.png", number, (32, 32))
    source = sources.Folder(src, references=src.with_name("before"))
    build(pipelines.make("flux"), source, cache, model={"max_length": 8}, reference_size="target")


@pytest.mark.parametrize(
    ("make", "to", "words"),
    [
        (of("pixart sigma"), "musubi", "a cache of pixart-sigma, .*prebake.Loader"),
        (of("musubi"), "sd-scripts", "a cache of qwen-image, .*--to musubi"),
        (of("wan 5b i2v"), "musubi", "wan 2.2 5B"),
        (flux_with_references, "musubi", "exactly one reference a row, unlike 000.png"),
        (of("sd"), "sd-scripts", r"multiples of 64, and the cache has 32x32 \(000.png\)"),
        (of("sd", size=64, clips=prebake.Clips(5)), "sd-scripts", "single pictures, not clips"),
        (of("sd", model={"text": False}), "sd-scripts", "without --no-text"),
        (only(encoders.Latents(models.vae()), letters()), "sd-scripts", "family is not known"),
        (only(colour()), "musubi", "has no latents"),
        (supplied, "sd-scripts", "imported or supplied"),
    ],
)
def test_refusals_name_their_cause_and_write_nothing(made, src, cache, out, make, to, words):
    fill(src, 1, (32, 32))
    make(made, src, cache)

    with pytest.raises(InputError, match=words):
        export_cache(cache, out, to=to)

    assert not out.exists()


def test_wrong_arguments(built, out):
    cache = prebake.open(built["musubi"])
    for given, to, words in [
        (cache, "kohya", "'musubi', 'sd-scripts'"),
        (prebake.mix([cache, cache]), "musubi", "A mix cannot be exported"),
        (cache.repeat(0), "musubi", "Nothing to export"),
    ]:
        with pytest.raises(InputError, match=words):
            export_cache(given, out, to=to)
    assert cli("export", built["musubi"], out, "--to", "kohya").exit_code == 2


# The command


def test_the_printed_command_survives_a_shell(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = 'it\'s "$HOME"; é\\n'

    printed = cli("export", built["musubi"], folder, "--to", "musubi").stdout
    report = json.loads(cli("export", built["musubi"], folder, "--to", "musubi", "--json").stdout)

    assert "3 rows of qwen-image for musubi; 6 files written" in printed
    assert all(line in printed for line in report["gives_up"] + report["notes"])
    (command,) = (line for line in printed.splitlines() if "accelerate launch" in line)
    assert shlex.split(command)[2:] == [report["script"], *report["flags"]]
    assert report["flags"][:2] == ["--dataset_config", str(tmp_path / folder / "dataset.toml")]
    assert len(exports.musubi_items(tmp_path / folder)) == 3


def test_an_export_to_a_disk_without_flock_knows_its_own_lock(built, out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    export_cache(built["musubi"], out, to="musubi")
    assert (out / "dataset.toml").is_file()


def test_a_busy_leftover_is_left_for_the_next_export(built, out):
    export_cache(built["musubi"], out, to="musubi")
    leftover = out / "tmp" / f"{'a' * 32}.partial"
    leftover.parent.mkdir()
    with strict_files(), open(leftover, "wb"):
        export_cache(built["musubi"], out, to="musubi")
    assert leftover.exists()
    export_cache(built["musubi"], out, to="musubi")
    assert not leftover.parent.exists()
