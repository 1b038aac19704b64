"""A config means what it means to its trainer. The expected values were worked out from each trainer's source."""

import json
import re

import numpy as np
import pytest
from support.archives import png, scanned, write_tar
from support.files import cli, noise, put, reasons, rows
from support.functions import letters

import prebake
from prebake import InputError
from prebake.maintenance.reencode import reencode
from prebake.sources import DatasetToml

SUBSET = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'd'\n"
MUSUBI = "[[datasets]]\nimage_directory = 'd'\n"
PIPE = "[[directory]]\npath = 'd'\n"


@pytest.fixture
def config(src):
    """Writes a config and its files: text, a list for JSON lines, a dict for JSON, or None for a picture."""

    def write(text, files):
        for number, (name, content) in enumerate(files.items()):
            (src / name).parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                put(src / name, number, (16, 16), format="PNG")
            elif isinstance(content, str):
                (src / name).write_text(content)
            else:
                (src / name).write_text("\n".join(map(json.dumps, [content] if isinstance(content, dict) else content)))
        (src / "set.toml").write_text(text)
        return src / "set.toml"

    return write


def test_sd_scripts_inherits_and_gives_repeats_class_tokens_and_is_reg(config, cache, tmp_path):
    text = f"""
        [general]
        caption_extension = '.tag'
        [[datasets]]
        num_repeats = 2
        [[datasets.subsets]]
        image_dir = 'data\\dog'
        class_tokens = 'sks dog'
        caption_prefix = 'photo,'
        num_repeats = 3
        [[datasets.subsets]]
        image_dir = '{put(tmp_path / "reg" / "a.png", 9, (16, 16)).parent}'
        is_reg = true
        class_tokens = 'dog'
    """
    files = {"data/dog/a.png": None, "data/dog/b.png": None, "data/dog/old/c.png": None, "data/dog/b.tag": "own\nnext"}
    assert "data/dog/old/c.png: ignored" in cli("build", config(text, files), cache, "--pixels").stderr
    (batch,) = prebake.Loader(prebake.open(cache), 20)
    expected = [("data/dog/a.png", "photo, sks dog", False), ("data/dog/b.png", "photo, own", False)] * 3
    found = zip(batch["id"], batch["caption"], batch["is_reg"].tolist(), strict=True)
    assert sorted(found) == sorted(expected + [("reg/a.png", "dog", True)] * 2)


@pytest.mark.parametrize(
    ("text", "captions"),
    [
        (SUBSET, ["one"]),
        (SUBSET + "caption_prefix = 'a'\ncaption_suffix = 'z'", ["a one z"]),
        (SUBSET + "enable_wildcard = true", ["one", "two"]),
        (SUBSET + "enable_wildcard = true\ncaption_prefix = 'a'\ncaption_suffix = 'z'", ["a one", "two z"]),
        (MUSUBI + "caption_extension = '.txt'", ["one\n\ntwo"]),
        (PIPE, ["one\n\ntwo"]),
        ("caption_prefix = 'sks'\n" + PIPE, ["sksone\n\ntwo"]),
    ],
)
def test_each_trainers_rule_for_several_lines(config, text, captions):
    scan = scanned(config(text, {"d/a.png": None, "d/a.txt": "one\n\ntwo\n"}))
    assert (scan.captions, scan.warnings) == ({"d/a.png": captions}, [])


@pytest.mark.parametrize(
    ("text", "captions"),
    [
        (SUBSET + "class_tokens = 'dog'", {"d/bare.png": ["dog"], "d/blank.png": []}),
        (MUSUBI + "caption_extension = '.txt'", {"d/blank.png": []}),
        (PIPE, {"d/blank.png": []}),
        ("skip_empty_caption = false\n" + PIPE, {"d/bare.png": [], "d/blank.png": []}),
    ],
)
def test_each_trainers_rule_for_a_missing_caption(config, text, captions):
    scan = scanned(config(text, {"d/bare.png": None, "d/blank.png": None, "d/blank.txt": "\n"}))
    assert scan.captions == captions
    assert ("leaves it out" in reasons(scan.warnings, "d/bare.png")) == (len(captions) == 1)


@pytest.mark.parametrize(
    ("keys", "caption"),
    [
        ("secondary_separator = ';;;'", "a, b ||| c,d"),
        ("keep_tokens_separator = '|||'", "a, b ||| c;;;d"),
        ("keep_tokens_separator = '|||'\nshuffle_caption = true", "a, b, c;;;d"),
    ],
)
def test_sd_scripts_separators(config, keys, caption):
    files = {"d/a.png": None, "d/a.caption": "a, b ||| c;;;d", "d/a.txt": "not the default extension"}
    assert scanned(config(SUBSET + keys, files)).captions == {"d/a.png": [caption]}


@pytest.mark.parametrize(
    ("keys", "first"),
    [
        ("", ["a frog"]),
        ("enable_wildcard = true", ["a frog, green, pond", "a toad, green, pond"]),
        ("enable_wildcard = true\ncaption_separator = '|'", ["a frog|green, pond", "a toad|green, pond"]),
    ],
)
def test_sd_scripts_metadata_has_tags_and_names_all_the_pictures(config, keys, first):
    metadata = {"a": {"caption": "a frog\na toad", "tags": "green, pond"}, "sub/b.png": {"tags": "red, barn"}}
    files = {"d/a.png": None, "d/sub/b.png": None, "d/c.png": None, "d/a.txt": "unread", "meta.json": metadata}
    scan = scanned(config(f"{SUBSET}metadata_file = 'meta.json'\n{keys}", files))
    assert scan.captions == {"d/a.png": first, "d/sub/b.png": ["red, barn"]}
    assert sorted(id for id, _ in scan.warnings) == ["d/a.txt", "d/c.png"]


def test_sd_scripts_metadata_with_full_paths_needs_no_folder(config, src):
    files = {"d/a.png": None, "d/rows.jsonl": [{"image_path": str(src / "d/a.png"), "caption": "a", "tags": "b"}]}
    scan = scanned(config("[[datasets]]\n[[datasets.subsets]]\nmetadata_file = 'd/rows.jsonl'", files))
    assert scan.captions == {"d/a.png": ["a, b"]}


def test_sd_scripts_takes_a_folder_once_in_each_dataset(config):
    again = "[[datasets.subsets]]\nimage_dir = './d/'\nnum_repeats = 5\n"
    scan = scanned(config(f"{SUBSET}num_repeats = 0\n{again}{again}{SUBSET}", {"d/a.png": None}))
    assert [item.repeats for item in scan.items] == [5, 1]
    assert re.search("below 1.*earlier subset", reasons(scan.warnings, "d"))


def test_sd_scripts_holds_out_the_same_pictures(config):
    text = "[general]\nvalidation_split = 0.3\nvalidation_seed = 42\n" + SUBSET
    scan = scanned(config(text, {f"d/{number}.png": None for number in range(10)}))
    # random.Random(42) shuffles ten things into 7 3 2 8 5 6 9 4 0 1.
    assert [item.id for item in scan.items if item.split == "val"] == ["d/0.png", "d/1.png", "d/4.png"]


def test_musubi_takes_stills_and_videos_from_one_folder_apart(config):
    files = {"d/a.png": None, "d/v.mp4": "", "d/v.txt": "moving", "c/a.png": None, "c/v.mp4": ""}
    text = f"{MUSUBI}num_repeats = 3\n[[datasets]]\nvideo_directory = 'd'\n"
    scan = scanned(config(text, files))
    assert ([(item.id, item.repeats) for item in scan.items], scan.warnings) == ([("d/a.png", 3), ("d/v.mp4", 1)], [])
    assert "gives no videos" in reasons(scanned(config(MUSUBI, files)).warnings, "d/v.mp4")
    assert len(scanned(config(MUSUBI * 2, files)).by_id) == 2


def test_musubi_numbers_its_controls(config, src):
    files = dict.fromkeys(["d/a.png", "d/a_1.png", "c/a_10.png", "c/a_0002.png", "c/a_1.png"])
    scan = scanned(config(MUSUBI + "control_directory = 'c'", files))
    controls = {item.id: item.inputs["control"].path for item in scan.items}
    assert controls == {"d/a.png": str(src / "c/a_0002.png"), "d/a_1.png": str(src / "c/a_1.png")}
    assert [id for id, _ in scan.warnings] == ["c/a_10.png"]


def test_musubi_lists(config, src, tmp_path, monkeypatch):
    records = [
        {
            "image_path": str(src / "d/a.png"),
            "caption": "one\ntwo",
            "control_path_0": "c.png",
            "control_path_1": "e.png",
        },
        {"image_path": f"{src.name}/d/be\u0301.png", "caption": "from the working folder"},
        {"image_path": "gone.png", "caption": "x"},
        {"image_path": str(put(tmp_path / "far" / "f.png", 9)), "caption": "far"},
    ]
    files = dict.fromkeys(["d/a.png", "d/b\u00e9.png", "d/c.png", "d/e.png"]) | {"d/rows.jsonl": records}
    path = config("[general]\nnum_repeats = 4\n[[datasets]]\nimage_jsonl_file = 'd/rows.jsonl'", files)
    monkeypatch.chdir(src.parent)
    scan = scanned(path)
    assert scan.captions == {"d/a.png": ["one\ntwo"], "d/b\u00e9.png": ["from the working folder"]}
    assert (scan.items[0].inputs["control"].path, scan.items[0].repeats) == (str(src / "d/c.png"), 4)
    assert "control_path_1" in reasons(scan.warnings, "e.png")
    assert re.search("no such file.*allow-outside", " ".join(reason for _, reason in scan.rejected))
    assert len(scanned(DatasetToml(path, allow_outside=True)).items) == 3


def test_diffusion_pipes_table_replaces_caption_files_and_describes_tars(config, src):
    table = {"a.png": ["one", "two"], "in/x.1.png": ["packed"]}
    path = config(PIPE, {"d/a.png": None, "d/b.png": None, "d/b.txt": "unread", "d/captions.json": table})
    write_tar(src / "d" / "0.tar", {"in/x.1.png": png(5), "in/x.2.png": png(6)})
    scan = scanned(path)
    assert scan.captions == {"d/0.tar/in/x.1.png": ["packed"], "d/a.png": ["one", "two"]}
    assert scan.items[0].inputs["image"].load() == png(5)
    assert sorted(id for id, _ in scan.warnings) == ["d/0.tar/in/x.2.png", "d/b.png", "d/b.txt"]


@pytest.mark.parametrize(("repeats", "draws"), [("2.0", [2] * 4), ("0.5", [0, 1, 0, 1]), ("1.25", [1, 1, 1, 2])])
def test_diffusion_pipe_repeats_by_fractions(config, repeats, draws):
    path = config(f"num_repeats = {repeats}\nskip_empty_caption = false\n{PIPE}", {f"d/{n}.png": None for n in "abcd"})
    assert [item.repeats for item in scanned(path).items] == draws


@pytest.mark.parametrize(("keys", "fallback"), [("", 1), ("default_mask_file = 'black.png'", 0)])
def test_a_picture_without_a_mask_is_trained_on_in_full(config, src, cache, keys, fallback):
    put(src / "m" / "a.png", np.repeat(np.uint8([[255, 0]] * 16), 8, axis=1))
    put(src / "black.png", (0, 0, 0))
    files = {"d/a.png": None, "d/a.txt": "a", "d/b.png": None, "d/b.txt": "b"}
    assert cli("build", config(f"{PIPE}mask_path = 'm'\n{keys}", files), cache, "--pixels").exit_code == 0
    assert [row["mask"][0].tolist() for row in rows(cache).values()] == [[1, 0], [fallback] * 2]


@pytest.mark.parametrize(
    ("text", "unused"),
    [
        (
            "seed = 1\n[general]\nnum_repeats = 2\nflip_aug = true\n" + SUBSET + "num_repeats = 3\nnum_repeat = 4",
            "seed, general.flip_aug (see --flip), datasets.subsets.num_repeat",
        ),
        (SUBSET + "[datasets.subsets.custom_attributes]\nx = 1", "datasets.subsets.custom_attributes"),
        (
            "[general]\ncaption_prefix = 'x'\n" + MUSUBI + "multiple_target = true",
            "general.caption_prefix, datasets.multiple_target",
        ),
        ("resolutions = [512]\nmask_path = 'd'\n" + PIPE, "resolutions (see --size or --as-trainer), mask_path"),
    ],
)
def test_every_key_that_is_not_honoured_is_named(config, text, unused):
    scan = scanned(config(text, {"d/a.png": None, "d/a.txt": "a"}))
    assert (scan.captions, scan.warnings) == ({"d/a.png": ["a"]}, [("set.toml", f"these keys are not used: {unused}")])


@pytest.mark.parametrize("text", [SUBSET, SUBSET + "metadata_file = 'meta.json'", MUSUBI, PIPE])
def test_every_option_that_a_message_names_can_be_given(config, cache, text):
    files = dict.fromkeys(["d/a.png", "d/10_x/b.png", "d/test/c.png"])
    files |= {"d/a.txt": "one\ntwo", "d/notes.csv": "", "meta.json": {"a": {"author": "x", "place": "y"}}}
    path = config("[general]\nresolution = 16\n" + text, files)
    said = cli("build", path, cache, "--pixels").stderr
    assert set(re.findall(r"--[a-z-]+", said)) == {"--size", "--as-trainer"}
    assert cli("build", path, cache, "--pixels", "--size", 16).exit_code == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("size = 3", "--config"),
        ("dataset = 'sets/dog.toml'", "dataset config that it names, sets/dog.toml"),
        ("[[datasets]]\nimage_dir = 'gone'", "gone does not exist"),
        (SUBSET + "is_reg = 'false'", "is_reg must be true or false"),
        ("datasets = 3", "not a dataset config"),
        ("[datasets]\nimage_directory = 'd'", r"not written as \[\[datasets\]\]"),
        ("[[datasets]]\ncache_directory = 'd'", "image_directory, image_jsonl_file"),
        ("[[datasets]]\n[[datasets.subsets]]", "needs an image_dir or a metadata_file"),
        ("[[directory]]", "needs a path"),
        (PIPE + "num_repeats = 0", "above 0"),
    ],
)
def test_wrong_configs(config, text, words):
    with pytest.raises(InputError, match=words):
        scanned(DatasetToml(config(text, {"d/a.png": None})))


class TestAsTrainer:
    @pytest.fixture
    def build(self, cache):
        def run(path, as_trainer=True, **options):
            wanted = [prebake.encoders.Pixels(), letters()]
            run.report = prebake.build(DatasetToml(path, as_trainer=as_trainer), cache, encoders=wanted, **options)
            table = prebake.open(cache, None).table.to_pylist()
            return {row["id"]: row for row in table}

        return run

    def test_a_folder_in_several_datasets_is_one_picture_at_several_sizes(self, config, build, src):
        def dataset(resolution, repeats, more=""):
            head = f"[[datasets]]\nresolution = {resolution}\nnum_repeats = {repeats}\n{more}\n"
            return head + "[[datasets.subsets]]\nimage_dir = 'd'\n"

        text = "[general]\nenable_bucket = true\nbucket_no_upscale = true\nbucket_reso_steps = 8\n"
        text += dataset(64, 1) + dataset(16, 3) + dataset([32, 16], 2, "enable_bucket = false")
        put(src / "d" / "big.png", 9, (64, 64))
        found = build(config(text, {"d/a.png": None}))
        assert {id: (row["target_size"], row["repeats"]) for id, row in found.items()} == {
            "d/a.png@16": ([16, 16], 3),
            "d/a.png@32x16": ([16, 32], 2),
            "d/big.png@16": ([16, 16], 3),
            "d/big.png@32x16": ([16, 32], 2),
            "d/big.png@64": ([64, 64], 1),
        }
        assert not reasons(build.report.warnings, "set.toml")
        assert reencode(src.parent / "cache-out", 5, str(src / "set.toml"))[0].result == "agrees"
        plain = build(src / "set.toml", as_trainer=False, size=16)
        assert list(plain) == list(build(src / "set.toml", size=16))
        assert sorted(plain)[:3] == ["d/a.png", "d/big.png", "subset 2/d/a.png"]

    def test_a_picture_that_one_dataset_holds_out_is_held_out_at_every_size(self, config, build):
        text = SUBSET.replace("\n", "\nresolution = 16\nvalidation_split = 0.5\n", 1)
        text += SUBSET.replace("\n", "\nresolution = 8\n", 1)
        found = build(config(text, {f"d/{name}.png": None for name in "abcd"}))
        assert [row["split"] for row in found.values()].count("val") == 4
        assert all(row["split"] == found[id.replace("@8", "@16")]["split"] for id, row in found.items())

    def test_sd_scripts_tags_follow_each_subsets_own_rules(self, config, build):
        text = "[general]\nshuffle_caption = true\nkeep_tokens = 2\n" + SUBSET + "caption_prefix = 'sks,'\n"
        text += "[[datasets.subsets]]\nimage_dir = 'e'\nkeep_tokens_separator = '|||'\nsecondary_separator = ';;;'\n"
        text += "[[datasets.subsets]]\nimage_dir = 'f'\nshuffle_caption = false\nenable_wildcard = true\n"
        text += "[[datasets.subsets]]\nimage_dir = 'g'\ncaption_tag_dropout_rate = 1\n"
        texts = {"d": "dog, a, b", "e": "x, y ||| a;;;b, c ||| z", "f": "{a|b}, c\nd", "g": "a, b, c, d"}
        files = {f"{name}/1.png": None for name in texts} | {f"{name}/1.txt": own for name, own in texts.items()}
        found = build(config(text, files), caption_rules=prebake.CaptionRules(variants=30))
        assert {id[0]: set(row["captions"]) for id, row in found.items()} == {
            "d": {"sks, dog, a, b", "sks, dog, b, a"},
            "e": {"x, y, a,b, c, z", "x, y, c, a,b, z"},
            "f": {"a, c", "b, c", "d"},
            "g": {"a, b"},
        }
        assert build.report.warnings == []

    def test_a_flag_wins_even_at_its_default_or_is_refused(self, config, cache):
        text = "[general]\nresolution = 8\ncaption_tag_dropout_rate = 1\nis_reg = true\n" + SUBSET
        command = ["build", config(text, {"d/a.png": None, "d/a.txt": "a, b"}), cache, "--pixels", "--as-trainer"]
        result = cli(*command, "--tag-dropout", 0, "--caption-prefix", "sks")
        assert rows(cache)["d/a.png"]["caption"] == "sks a, b"
        assert "also goes on 1 regularisation picture" in result.stderr
        assert "give --size too" in cli(*command, "--buckets", "--no-upscale").stderr

    def test_without_it_the_rows_are_as_they_were_and_the_warning_says_how(self, config, build):
        text = "[general]\nshuffle_caption = true\nresolution = 8\n" + SUBSET
        path = config(text, {"d/a.png": None, "d/a.txt": "a, b, c, d, e"})
        (row,) = build(path, as_trainer=False).values()
        assert (row["captions"], row["target_size"]) == (["a, b, c, d, e"], [16, 16])
        assert "general.shuffle_caption (see --as-trainer)" in reasons(build.report.warnings, "set.toml")
        (row,) = build(path).values()
        assert (row["id"], len(row["captions"]), row["target_size"]) == ("d/a.png", 8, [8, 8])

    @pytest.mark.parametrize(
        ("keys", "shape"),
        [("", (16, 16)), ("no_resize_control = true", (24, 48)), ("control_resolution = [32, 32]", (24, 40))],
    )
    def test_musubis_controls_are_references_of_the_size_that_it_gives_them(
        self, config, build, src, cache, keys, shape
    ):
        for name in ("a_0", "a_1"):
            put(src / "c" / f"{name}.png", 5, (48, 24))
        build(
            config(f"{MUSUBI}resolution = [16, 16]\ncontrol_directory = 'c'\n{keys}", {"d/a.png": None, "d/a.txt": "x"})
        )
        row = rows(cache)["d/a.png"]
        assert row["reference_0_pixels"].shape[1:] == row["reference_1_pixels"].shape[1:] == shape
        assert build.report.warnings == []

    def test_musubis_lists_name_them_by_number(self, config, build, cache):
        entry = {"image_path": "a.png", "control_path_0": "x.png", "control_path_1": "y.png", "caption": "p"}
        lost = entry | {"image_path": "x.png", "control_path_1": "gone.png"}
        files = dict.fromkeys(["a.png", "x.png", "y.png"]) | {"l.jsonl": [entry, lost]}
        (id,) = build(config("[[datasets]]\nimage_jsonl_file = 'l.jsonl'", files), max_rejected=1)
        assert np.array_equal(rows(cache)[id]["reference_1_pixels"].permute(1, 2, 0), noise(2, (16, 16)))
        assert "its reference_1, gone.png: there is no such file" in build.report.rejected[0][1]

    def test_diffusion_pipes_resolutions_shuffles_and_controls(self, config, build, cache):
        text = "resolutions = [32, [128, 32]]\ncache_shuffle_num = 20\ncaption_prefix = 'sks-'\n"
        found = build(config(f"{text}{PIPE}control_path = 'c'", {"d/a.png": None, "d/a.txt": "a, b", "c/a.png": None}))
        assert list(found) == ["d/a.png@32", "d/a.png@64"]
        assert [set(row["captions"]) for row in found.values()] == [{"sks-a, b", "sks-b, a"}] * 2
        assert rows(cache)["d/a.png@64"]["reference_0_pixels"].shape == (3, 64, 64)

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            (MUSUBI + "resolution = '512,512'", "resolution must be a whole number or"),
            (MUSUBI + "resolution = 16\n" + MUSUBI, "only some of its data sets"),
            ("resolutions = 512\n" + PIPE, "must be a list"),
            (SUBSET + "caption_tag_dropout_rate = 10", r"set\.toml: .*from 0 to 1"),
        ],
    )
    def test_a_wrong_value_is_named(self, config, build, text, words):
        with pytest.raises(InputError, match=words):
            build(config(text, {"d/a.png": None, "d/a.txt": "a"}))
