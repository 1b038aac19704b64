"""`update` gives what a build with all its flags would, with as little at hand as the change needs."""

import json
import shlex
import shutil

import fsspec
import pytest
import torch
from support import edit_pipelines, fixture, models
from support.archives import write_tar
from support.damage import current, sign
from support.files import assert_same, cli, fill, noise, put, reasons, rows, shards, tree
from support.functions import colour, letters
from support.videos import film

import prebake
from prebake import Buckets, CaptionRules, InputError, encoders, sources
from prebake.builder import destination
from prebake.maintenance.gc import collect


@pytest.fixture
def here(tmp_path, saved, monkeypatch):
    """A project folder, with models of its own that a test may take away."""
    monkeypatch.chdir(tmp_path)
    for name in ("t5", "dinov2", "sd", "vae"):
        shutil.copytree(saved / name, name)
    for number in range(4):
        put(tmp_path / "photos" / f"{number}.png", number, (64 + 32 * (number % 2), 64), f"a cat, photo {number}")
        put(tmp_path / "masks" / f"{number}.png", 9, (64 + 32 * (number % 2), 64))
    return tmp_path


def run(line):
    result = cli(*shlex.split(line), "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(line):
    before = prebake.open("cache", None).snapshot
    result = cli(*shlex.split(line))
    assert result.exit_code in (1, 2)
    assert prebake.open("cache", None).snapshot == before
    return result.stderr


def table(path, captions):
    path.write_text("file_name,caption\n" + "".join(f'{name},"{text}"\n' for name, text in captions.items()))
    return path


class TestFlags:
    @pytest.mark.parametrize(
        ("first", "change", "whole"),
        [
            ("--pixels --size 32 --buckets --flip", "--size 48", "--pixels --size 48 --buckets --flip"),
            ("--pixels --size 32 --flip --val 1", "--reset flip --reset val", "--pixels --size 32"),
            ("--pixels --size 32", "--masks masks --text t5", "--pixels --size 32 --masks masks --text t5"),
            ("--pixels --size 32 --masks masks", "--reset masks", "--pixels --size 32"),
            ("--pixels --size 32 --masks masks", "--mask-values weights", "{first} {change}"),
            ("--features dinov2 --text t5 --flip", "--drop features", "--text t5"),
            ("--features dinov2 --codec int8", "--text t5 --max-length 4", "{first} {change}"),
            ("--features dinov2 --text t5", "--features-layers 1 --dtype fp32", "{first} {change}"),
            ("--model sd --size 32 --control masks", "--vae vae", "{first} {change}"),
            ("--model sd --size 32", "--no-text", "{first} {change}"),
            ("--model sd --size 32", "--text t5", "{first} {change}"),
            ("--model sd --size 32 --no-text", "--reset no-text", "--model sd --size 32"),
            ("--text t5 --caption-prefix 'x y'", "--caption-variants 2 --shuffle-tags", "{first} {change}"),
            (
                "--vae vae --text t5 --size 32 --flip",
                "--drop latents --text t5 --max-length 4",
                "--text t5 --max-length 4",
            ),
            ("--text t5 --exclude 0.png", "--reset exclude-from", "--text t5"),
            ("--text t5 --exclude 0.png", "--exclude 1.png", "{first} {change}"),
            ("--text t5 --exclude 0.png", "--reset exclude --exclude 1.png", "--text t5 --exclude 1.png"),
            ("--pixels --size 32,48 --buckets --no-upscale --background black", "--crops 2", "{first} {change}"),
        ],
    )
    def test_they_are_changes_to_the_last_build_and_info_has_the_whole_command(self, here, first, change, whole):
        run(f"build photos cache {first}")
        updated = run(f"update cache {change}")["snapshot"]
        assert updated == run(f"build photos fresh {whole.format(first=first, change=change)}")["snapshot"]
        described = run("info cache")
        assert described["not_in_command"] == []
        again = run(described["command"].removeprefix("prebake "))
        assert (again["snapshot"], sum(again["encoded"].values())) == (updated, 0)

    def test_it_picks_up_edits_and_changed_weights_after_the_project_has_moved(
        self, here, monkeypatch, tmp_path_factory
    ):
        run("build photos cache --text t5 --features dinov2")
        monkeypatch.chdir(elsewhere := tmp_path_factory.mktemp("moved"))
        moved = shutil.move(here, elsewhere / "project")
        put(moved / "photos/new.png", 7, caption="a dog")
        assert run("update project/cache")["encoded"] == {"text": 1, "features": 1}
        models.t5(seed=5).save_pretrained(moved / "t5")
        assert run("update project/cache")["reasons"]["text"] == {"weights changed": 6}

    def test_a_moved_source_brings_its_masks_and_fixes_along(self, here):
        table(here / "fixes.csv", {"0.png": "a dog"})
        first = run("build photos cache --pixels --size 32 --masks masks --caption-fixes fixes.csv")
        (here / "disk").mkdir()
        for name in ("photos", "masks", "fixes.csv"):
            shutil.move(name, "disk")
        assert run("update cache --source disk/photos")["snapshot"] == first["snapshot"]
        command = run("info cache")["command"]
        assert all(f"disk/{name}" in command for name in ("photos", "masks", "fixes.csv"))

    def test_after_a_rollback_it_repeats_that_snapshots_build(self, here):
        first = run("build photos cache --pixels --size 32")
        run("update cache --size 16 --exclude 0.png")
        run("rollback cache")
        assert run("update cache")["snapshot"] == first["snapshot"]

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            ("--drop nothing", "no column nothing to drop. The cache has features"),
            ("--drop features_pooled", "in the entries of features"),
            ("--drop features", "Nothing to encode"),
            ("--max-length 8", "goes with|would change none"),
            ("--reset features", "give --drop"),
            ("--reset colour", "the name of a flag"),
            ("--source nowhere", "does not exist"),
            ("--codec int4", "codec must be one of"),
        ],
    )
    def test_mistakes_are_named_and_change_nothing(self, here, change, words):
        run("build photos cache --features dinov2")
        said = refusal(f"update cache {change}")
        assert any(part in said for part in words.split("|"))

    def test_a_new_size_keeps_the_buckets_step(self, here):
        prebake.build("photos", "cache", encoders=encoders.Pixels(), size=Buckets(32, step=4))
        fresh = prebake.build("photos", "fresh", encoders=encoders.Pixels(), size=Buckets(48, step=4))
        assert run("update cache --size 48")["snapshot"] == fresh.snapshot

    def test_prompts_go_with_the_last_text_encoder(self, here):
        prebake.build("photos", "cache", encoders=letters(), prompts=["a"])
        assert list(run("update cache --drop text --features dinov2 --size 32")["encoded"]) == ["features"]

    def test_info_names_a_control_that_has_lost_its_like(self, here):
        run("build photos cache --vae vae --size 32 --control masks")
        run("update cache --drop latents")
        assert run("info cache")["not_in_command"] == ["the column control_latents"]

    def test_info_names_what_flags_cannot_say(self, here):
        wanted = [encoders.Text("t5", name="t5"), encoders.Pixels(), colour()]
        prebake.build("photos", "cache", encoders=wanted, size=32, prompts=["a"])
        described = run("info cache")
        assert described["command"] == "prebake build photos cache --pixels --size 32"
        assert [words[:14] for words in described["not_in_command"]] == [
            "the column t5",
            "the column col",
            "1 validation p",
        ]
        put(here / "photos/0.png", 0, caption="a dog")
        assert run("update cache")["encoded"] == {"t5": 1, "pixels": 0, "colour": 0}


class TestCaptions:
    @pytest.fixture
    def described(self, here):
        """With a table of its own, as the only captions."""
        for path in here.glob("photos/*.txt"):
            path.unlink()
        lines = "".join(f"{number}.png,old {number},{'xy'[number % 2]},{number}\n" for number in range(4))
        (here / "photos/metadata.csv").write_text("file_name,caption,label,score\n" + lines)
        run("build photos cache --pixels --size 32")
        return here

    def captions(self, cache="cache"):
        return prebake.open(cache).table["caption"].to_pylist()

    @pytest.mark.parametrize("source", ["", "--source none"])
    @pytest.mark.parametrize("names", [["1.png"], ["0.png", "1.png", "2.png", "3.png"]])
    @pytest.mark.parametrize("place", ["fixes.csv", "photos/fixes.csv"])
    def test_a_table_changes_nothing_but_the_captions_that_it_has(self, described, source, names, place):
        before = rows("cache")
        table(described / place, dict.fromkeys(names, "new"))
        fixed = run(f"update cache --captions {place} {source}")["snapshot"]
        assert_same(rows("cache"), {id: row | {"caption": "new"} if id in names else row for id, row in before.items()})
        assert run("update cache")["snapshot"] == fixed
        assert run(run("info cache")["command"].removeprefix("prebake "))["snapshot"] == fixed

    def test_one_that_describes_every_picture_becomes_the_sources_own(self, described):
        lines = "".join(f"{number}.png,new,{number}\n" for number in range(4))
        (described / "all.csv").write_text("file_name,caption,stars\n" + lines)
        fresh = run("build photos fresh --pixels --size 32 --captions all.csv")
        assert run("update cache --captions all.csv")["snapshot"] == fresh["snapshot"]

    def test_tables_add_up_and_are_read_again_until_they_are_taken_back(self, described):
        first, second = table(described / "a.csv", {"0.png": "a", "1.png": "a"}), described / "b.csv"
        table(second, {"1.png": "b"})
        run("update cache --captions a.csv")
        run("update cache --captions b.csv --source none")
        assert self.captions() == ["a", "b", "old 2", "old 3"]
        table(first, {"0.png": "edited", "1.png": "a"})
        run("update cache --source none")
        assert self.captions() == ["edited", "b", "old 2", "old 3"]
        second.unlink()
        run("update cache --source none")
        assert self.captions() == ["edited", "b", "old 2", "old 3"]
        assert "b.csv, does not exist. Put it back, or give --reset" in refusal("update cache")
        assert "Taking back a fix needs the source" in refusal("update cache --reset caption-fixes --source none")
        run("update cache --reset captions")
        assert self.captions() == ["old 0", "old 1", "old 2", "old 3"]

    def test_a_table_may_outlive_its_pictures(self, described):
        table(described / "a.csv", {"0.png": "a"})
        run("update cache --captions a.csv")
        run("update cache --exclude 0.png --source none")
        assert run("update cache --source none")["warnings"] == []
        (described / "photos/0.png").unlink()
        assert run("update cache")["rows"] == 3

    def test_a_copys_fix_outlasts_the_return_of_its_source(self, described):
        table(described / "a.csv", {"0.png": "a"})
        run("copy cache part")
        run("update part --captions a.csv")
        run("update part --source photos")
        assert self.captions("part") == ["a", "old 1", "old 2", "old 3"]


class TestWithoutModels:
    def test_a_column_is_kept_until_its_inputs_change(self, here):
        run("build photos cache --model sd --features dinov2 --size 32 --buckets")
        shutil.rmtree("dinov2")
        for weights in (here / "sd/vae").glob("*.safetensors"):
            weights.unlink()
        (here / "photos/0.txt").write_text("a dog")
        (here / "photos/1.png").unlink()
        (here / "photos/2.png").rename(here / "photos/9.png")
        report = run("update cache")
        assert (report["rows"], report["encoded"]) == (3, {"latents": 0, "text": 1, "features": 0})
        put(here / "photos/new.png", 7)
        said = refusal("update cache --drop latents")
        assert "features: it has 1 entry to encode (new), and cannot load dinov2" in said
        assert "dinov2 is not there. Give the model (--features)" in said

    def test_code_must_be_given_again_and_a_loaded_model_too(self, src, cache):
        fill(src, 2, (16, 16))
        prebake.build(src, cache, encoders=[letters(), encoders.Features(models.vision("vit"))], size=16)
        (src / "000.txt").write_text("new")
        with pytest.raises(InputError, match=r"text: it has 1 entry to encode \(caption changed\).*Function again"):
            prebake.update(cache)
        assert prebake.update(cache, encoders=letters()).encoded == {"text": 1, "features": 0}
        with pytest.raises(InputError, match="features: it has 2 entries to encode"):
            prebake.update(cache, size=24)

    def test_conversion_keeps_the_rejections_that_only_the_model_could_find_again(self, src, cache):
        fill(src, 5, (8, 8))
        shaky = encoders.Module("x", torch.nn.Flatten(), fn=lambda net, x: net(x / (x[:, :1, :1, :1] - first)))
        first = int(noise(0, (8, 8))[0, 0, 0])
        assert len(prebake.build(src, cache, encoders=shaky).rejected) == 1
        assert prebake.update(cache, codec={"x": "int8"}).converted == {"x": 4}
        collect(cache, keep=1)
        assert len(prebake.update(cache).rejected) == 1

    def test_references_keep_their_familys_sizes(self, src, cache, tmp_path):
        fill(src, 2, (64, 64))
        fill(tmp_path / "inputs", 2, (96, 64), captions=False)
        source = sources.Folder(src, references=tmp_path / "inputs")
        wanted = encoders.from_pipeline(edit_pipelines.kontext(), text=False)
        first = prebake.build(source, cache, encoders=wanted, size=32, reference_size=32)
        assert prebake.update(cache).snapshot == prebake.update(cache, source=False).snapshot == first.snapshot
        put(tmp_path / "inputs/000_1.png", 5)
        with pytest.raises(InputError, match="another number of references"):
            prebake.update(cache)


class TestWithoutTheSource:
    def build(self, src, cache, *more, **options):
        usual = {"size": Buckets([8, 16], 8), "flip": True, "crops": 2, "val": 2}
        return prebake.build(src, cache, encoders=[encoders.Pixels(), colour(), *more], **usual | options)

    @pytest.fixture
    def away(self, src, cache):
        """The source, once the cache is built and it has been taken elsewhere."""
        for number in range(6):
            put(src / f"{number}.png", number, (16 + 8 * (number % 3), 16))
        lines = (f'{number}.png,"a, b {number}",{"xy"[number % 2]},{number / 2}\n' for number in range(6))
        (src / "metadata.csv").write_text("file_name,text,label,score\n" + "".join(lines))
        self.build(src, cache)
        return src.rename(src.with_name("away"))

    @pytest.mark.parametrize(
        "changes",
        [
            {},
            {"exclude": ["1.png", "4*"]},
            {"val": 3},
            {"prompts": ["p"]},
            {"caption_rules": CaptionRules("t", variants=2, shuffle=True, keep_trigger=True)},
        ],
        ids=str,
    )
    def test_a_text_encoder_and_a_derived_column_are_added(self, away, cache, tmp_path, changes):
        more = [letters(), encoders.Module("edges", torch.nn.MaxPool2d(2), "pixels", pixel_range=(0, 1))]
        report = prebake.update(cache, encoders=more, **changes)
        assert "is not there" in reasons(report.warnings, "source")
        assert report.snapshot == self.build(away, tmp_path / "fresh", *more, **changes).snapshot
        assert_same(rows(cache), rows(tmp_path / "fresh"))
        assert prebake.update(cache).snapshot == prebake.update(cache, source=away).snapshot == report.snapshot

    def test_captions_are_replaced_from_a_table_under_the_remembered_rules(self, away, cache, tmp_path):
        prebake.update(cache, encoders=letters(), caption_rules=CaptionRules("ohwx"))
        fixes = table(tmp_path / "fixes.csv", {"2.png": "new", "gone.png": "x"})
        report = prebake.update(cache, encoders=letters(), captions=fixes)
        assert report.encoded == {"pixels": 0, "colour": 0, "text": 1}
        assert "no such picture" in reasons(report.warnings, "gone.png")
        captions = {id: row["caption"] for id, row in rows(cache).items()}
        assert [captions[id] for id in ("2.png@8", "2.png@16", "3.png@8")] == ["ohwx new", "ohwx new", "ohwx a, b 3"]
        with pytest.raises(InputError, match="only as the last build's rules made them"):
            prebake.update(cache, encoders=letters(), caption_rules=CaptionRules("other"))

    @pytest.mark.parametrize(
        ("changes", "words"),
        [
            ({"size": 8}, "A change of size needs the pictures"),
            ({"encoders": encoders.Pyramid(2)}, "pyramid would have to be encoded from each row's image"),
            ({"masks": "alpha"}, "masks needs the source, and .* is not there"),
            ({"exclude": "*"}, "No row would be left"),
            ({"drop": None}, "drop must be a name"),
            ({"flipp": True}, "Did you mean flip"),
        ],
    )
    def test_what_needs_the_pictures_says_so(self, away, cache, changes, words):
        before = prebake.open(cache).snapshot
        with pytest.raises(InputError, match=words):
            prebake.update(cache, **changes)
        assert prebake.open(cache).snapshot == before

    def test_an_exclusion_is_not_forgotten_while_its_rows_cannot_come_back(self, away, cache):
        prebake.update(cache, exclude="1.png")
        with pytest.raises(InputError, match="Taking back an exclusion needs the pictures"):
            prebake.update(cache, exclude=[])
        assert prebake.update(cache, source=away).excluded == 1

    def test_a_model_that_cannot_be_checked_says_so(self, src, cache, caplog):
        fill(src, 2, (8, 8))
        module = encoders.Module("x", torch.nn.MaxPool2d(2), pixel_range=(0, 1))
        prebake.build(src, cache, encoders=module)
        assert prebake.update(cache, source=False, encoders=module).encoded == {"x": 0}
        assert "x: it is not spot-checked" in caplog.text

    def test_lost_entries_are_not_passed_over(self, away, cache):
        shards(cache, "pixels")[0].unlink()
        with pytest.raises(InputError, match="which the cache has lost"):
            prebake.update(cache)

    def test_clips_tensors_and_rejections_stay_as_they_are(self, src, cache, tmp_path):
        film(src / "a.mp4", 12)
        (src / "broken.png").write_bytes(b"half")
        first = prebake.build(src, cache, encoders=encoders.Pixels(), size=16, clips=prebake.Clips(3, take="chunks"))
        again = prebake.update(cache, source=False)
        assert (again.snapshot, again.rejected) == (first.snapshot, first.rejected)

        given = sources.Tensors({"x": torch.ones(3, 2), "y": torch.zeros(3), "caption": ["a", "b", "c"]})
        prebake.build(given, tmp_path / "tensors")
        prebake.update(tmp_path / "tensors", encoders=encoders.Module("z", torch.nn.Tanh(), "x"), drop="y")
        assert prebake.open(tmp_path / "tensors").columns == ["id", "caption", "x", "z"]
        assert prebake.update(tmp_path / "tensors", source=given).encoded == {"z": 0, "x": 0, "y": 0}

    def test_a_table_goes_over_a_tars_captions_with_or_without_it(self, src, cache, tmp_path):
        fill(src, 2, (8, 8))
        members = {path.name: path.read_bytes() for path in sorted(src.iterdir())}
        archive = write_tar(tmp_path / "a.tar", members)
        prebake.build(archive, cache, encoders=encoders.Pixels())
        fixes = table(tmp_path / "fixes.csv", {next(iter(rows(cache))): "new"})
        without = prebake.update(cache, source=False, captions=fixes)
        assert prebake.open(cache).table["caption"].to_pylist() == ["new", "photo 1"]
        assert prebake.update(cache).snapshot == without.snapshot


class TestCopies:
    def test_a_subset_stays_one_and_names_no_path_or_pattern(self, here):
        run("build photos cache --model sd --features dinov2 --size 32 --val 1 --exclude 3.png")
        run("copy cache part --split val")
        first = prebake.open("part", None).snapshot
        assert not any(word in content for content, _ in tree("part").values() for word in (b"3.png", b"$path"))
        assert run("update part")["snapshot"] == first
        assert run("update part --text t5 --codec int8")["splits"] == {"train": 0, "val": 1, "test": 0}

    def test_naming_its_model_again_keeps_that_models_options(self, here):
        run("build photos cache --text t5 --max-length 4 --codec int8")
        run("copy cache part")
        table(here / "fixes.csv", {"0.png": "a dog"})
        assert run("update part --captions fixes.csv --text t5")["encoded"] == {"text": 1}
        assert run("update part --max-length 6")["reasons"] == {"text": {"max_length changed": 5}}

    def test_a_merge_of_precisions_keeps_its_entries(self, here):
        run("build photos fast --text t5 --features dinov2 --precision bf16 --codec int8 --exclude '[01].png'")
        run("build photos exact --text t5 --features dinov2 --precision fp32 --codec int8 --exclude '[23].png'")
        run("copy fast exact both --any-precision")
        assert not any(run("update both --exclude 1.png")["encoded"].values())
        for id, row in rows("both").items():
            original = rows("exact" if id == "0.png" else "fast")[id]
            assert_same(row["text"].to(original["text"].dtype), original["text"])


class TestWhatIsRemembered:
    def test_another_data_set_in_the_remembered_place_is_refused(self, src, cache):
        fill(src, 2, (8, 8))
        prebake.build(src, cache, encoders=encoders.Pixels())
        shutil.rmtree(src)
        put(src / "other.png", 9, (8, 8))
        with pytest.raises(InputError, match="holds none of the cache's pictures"):
            prebake.update(cache)
        assert prebake.update(cache, source=src).rows == 1

    def test_an_update_that_waited_for_the_lock_starts_from_what_was_committed(self, src, cache, monkeypatch):
        fill(src, 2, (8, 8))
        prebake.build(src, cache, encoders=encoders.Pixels())
        alone = destination.alone

        def after_another(storage):
            monkeypatch.setattr(destination, "alone", alone)
            prebake.update(cache, encoders=letters())
            return alone(storage)

        monkeypatch.setattr(destination, "alone", after_another)
        assert list(prebake.update(cache, encoders=colour()).encoded) == ["pixels", "text", "colour"]

    @pytest.mark.parametrize(
        "secret", ["memory://me:SECRET@bucket/a", "memory://SECRET@bucket/a", "memory://bucket/a?sig=SECRET"]
    )
    def test_no_credential_is_stored(self, src, cache, secret):
        memory = fsspec.filesystem("memory")
        memory.pipe(f"{secret}/a.png", fill(src, 1, (8, 8))[0].read_bytes())
        try:
            prebake.build(secret, cache, encoders=encoders.Pixels())
        finally:
            memory.rm_file(f"{secret}/a.png")
        assert not any(b"SECRET" in content for content, _ in tree(cache).values())
        assert "remembers no source" in reasons(prebake.update(cache).warnings, "source")

    def test_a_remote_cache_finds_its_local_source(self, src, tmp_path):
        fill(src, 2, (8, 8))
        url = f"memory://{tmp_path.name}/cache"
        prebake.build(src, url, encoders=encoders.Pixels())
        put(src / "new.png", 5, (8, 8))
        assert prebake.update(url).encoded == {"pixels": 1}

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            (lambda build: build["encoders"][0]["call"].update(type="os.system"), "must be one of"),
            (lambda build: build["encoders"][0]["call"]["arguments"].update(fn="print"), "unexpected keyword"),
            (lambda build: build["source"].update(type="builtins.eval"), "must be one of"),
            (
                lambda build: build["source"]["arguments"].update(source="simplecache::memory://a"),
                "only if you give it",
            ),
            (lambda build: build["source"]["arguments"].update(masks="reference://a"), "only if you give it"),
            (lambda build: build["source"]["arguments"].update(source=[[3]]), "must be a path"),
            (lambda build: build["options"].update(size={"run": 1}), "does not understand"),
            (lambda build: build["options"].update(caption_fixes=[{"path": "reference://a"}]), "only if you give it"),
            (lambda build: build.update(hook="x"), "unknown field: hook"),
        ],
    )
    def test_it_is_only_data(self, src, cache, change, words):
        fill(src, 1, (8, 8))
        prebake.build(src, cache, encoders=encoders.Pixels())
        body = json.loads(current(cache).read_text())
        change(body["build"])
        sign(current(cache), body)
        with pytest.raises(InputError, match=words):
            prebake.update(cache)
        assert cli("info", cache).exit_code == 0

    def test_a_pipelines_own_code_is_not_run(self, here):
        run("build photos cache --model sd --size 32")
        (here / "sd/text_encoder/planted.py").write_text(f"open({str(here / 'ran')!r}, 'w')")
        config = json.loads((here / "sd/text_encoder/config.json").read_text())
        config |= {"model_type": "planted", "auto_map": {"AutoModel": "planted.M", "AutoConfig": "planted.C"}}
        (here / "sd/text_encoder/config.json").write_text(json.dumps(config))
        (here / "photos/0.txt").write_text("a dog")
        refusal("update cache")
        assert not (here / "ran").exists()


_FIRST_RELEASE = """
from prebake.cli import app
for line in (
    "photos cache --model sd --features dinov2 --size 32 --buckets --flip --val 1",
    "photos tabled --pixels --size 32 --captions captions.csv",
    "photos masked --pixels --size 32 --masks masks",
):
    app(["build", *line.split()], standalone_mode=False)
"""


def test_release_1s_caches_are_updated_as_far_as_they_recorded_enough(here, release_1):
    table(here / "captions.csv", {f"{number}.png": f"from a table {number}" for number in range(4)})
    release_1(_FIRST_RELEASE)
    assert "release 1 did not record" in str(run("info cache")["not_in_command"])
    put(here / "photos/new.png", 7, caption="a dog")
    assert "cannot load dinov2" in refusal("update cache")
    report = run("update cache --features dinov2")
    assert report["encoded"] == {"latents": 2, "text": 1, "features": 2}
    flags = "--model sd --features dinov2 --size 32 --buckets --flip --val 1"
    assert report["snapshot"] == run(f"build photos fresh {flags}")["snapshot"]

    assert "Give --source with the flags of its build" in refusal("update tabled")
    run("update tabled --source none --text t5")
    assert "Give --source with the flags of its build" in refusal("update tabled")
    run("update tabled --source photos --captions captions.csv")
    assert run("update tabled")["rows"] == 5
    assert "--masks" in refusal("update masked")


def test_the_committed_cache_of_format_1_takes_a_new_column_with_nothing_else_at_hand(cache):
    shutil.copytree(fixture.FOLDER / "cache", cache)
    before = rows(cache)
    assert prebake.update(cache).snapshot == prebake.open(fixture.FOLDER / "cache").snapshot
    prebake.update(cache, encoders=letters("more"))
    assert_same({id: {name: row[name] for name in before[id]} for id, row in rows(cache).items()}, before)
