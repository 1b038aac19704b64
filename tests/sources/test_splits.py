"""Held-out data stays out of train."""

import pytest
from datasets.data_files import SPLIT_KEYWORDS
from support.archives import png, scanned, write_parquet, write_tar
from support.files import reasons

import prebake
from prebake.sources import Dataset, Folder, Parquet

HUB_NAMES = [
    (word, {"validation": "val"}.get(str(split), str(split)))
    for split, words in SPLIT_KEYWORDS.items()
    for word in words
    if split != "train"
]


def lay_out(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("parquet"):
            write_parquet(root / name, {"image": [{"bytes": png(0), "path": name}]})
        elif name.endswith("tar"):
            write_tar(root / name, {f"{name}/0.png": png(0)})
        else:
            (root / name).write_bytes(b"")
    return root


def splits(source):
    return {item.id.removesuffix("/0"): item.split for item in scanned(source).items}


@pytest.mark.parametrize(("word", "split"), HUB_NAMES)
@pytest.mark.parametrize(
    "form",
    [
        "{}/a.png",
        "data/{}2017/a.png",
        "my_{}_set/a.png",
        "{}_01.png",
        "data/{}-00000-of-00001-9f3c.parquet",
        "default/{}/0000.parquet",
        "laion-{}-000.tar",
    ],
)
def test_every_name_that_the_hub_knows(src, word, split, form):
    expected = {form.format("train"): "train", form.format(word): split}
    assert splits(lay_out(src, expected)) == expected


@pytest.mark.parametrize(("word", "split"), HUB_NAMES)
def test_a_dict_of_data_sets(word, split):
    assert splits(Dataset({word: [{"image": png(0)}]})) == {word: split}


@pytest.mark.parametrize(
    "expected",
    [
        {"validation/a.png": "val", "test/a.png": "test"},
        {"test/a.png": "test"},
        {"a.png": "train", "val/a.png": "val"},
        {"photos/a.png": "train", "photos_test/a.png": "test", "x/a.png": "train", "y/a.png": "train"},
        {"validation-0.parquet": "val", "test-0.parquet": "test"},
        {"data/test/0.parquet": "test"},
    ],
)
def test_held_out_data_with_no_train_beside_it_gets_a_warning(src, expected):
    assert splits(lay_out(src, expected)) == expected
    assert any("--no-splits" in reason for _, reason in scanned(src).warnings)
    kind = Parquet if "parquet" in min(expected) else Folder
    assert set(splits(kind(src, splits=False)).values()) == {"train"}


@pytest.mark.parametrize(
    "form", ["{split}/{label}", "{label}/{split}", "data/{split}/{label}", "seg_{split}/seg_{split}/{label}"]
)
def test_splits_are_never_classes(src, form):
    expected = {
        f"{form.format(split=split, label=label)}/a.png": (split, label)
        for split in ("train", "test")
        for label in ("cat", "dog")
    }
    scan = scanned(lay_out(src, [*expected, "banner.png"]))
    assert scan.classes == ["cat", "dog"]
    assert {id: (scan.by_id[id].split, scan.classes[scan.by_id[id].label]) for id in expected} == expected


@pytest.mark.parametrize(
    "folders",
    [
        ["bus", "train"],
        ["valid", "invalid"],
        ["beaker", "bullet_train", "flask", "ox", "test_tube"],
        ["cat", "dog", "train", "test_tube"],
        ["val_kilmer", "dev_patel", "tom_hanks", "freight_train"],
        ["flux", "flux-dev", "sdxl"],
        ["10_test", "5_dog"],
        ["train/cat", "train/test"],
    ],
)
def test_classes_that_sound_like_splits(src, folders):
    scan = scanned(lay_out(src, [f"{folder}/a.png" for folder in folders]))
    assert ({item.split for item in scan.items}, len(scan.classes)) == ({"train"}, len(folders))


def test_a_doubtful_name_gets_a_warning_unless_it_is_a_stated_class(src):
    lay_out(src, ["cat/a.png", "dog/a.png", "final_test/a.png"])
    assert "used for training" in reasons(scanned(src).warnings, "final_test/")
    (src / "final_test").rename(src / "test")
    scan = scanned(Folder(src, classes=["cat", "dog", "test"]))
    assert ([(item.split, item.label) for item in scan.items][-1], scan.warnings) == (("train", 2), [])


def test_a_hub_split_of_another_name_is_not_train(src):
    expected = {"train-00000-of-00001.parquet": "train", "unsupervised-00000-of-00001.parquet": "test"}
    assert splits(lay_out(src, expected)) == expected
    assert "held out as test" in reasons(scanned(src).warnings, "unsupervised-00000-of-00001.parquet")


def test_one_shard_that_is_named_as_the_source_is_for_training(src):
    scan = scanned(lay_out(src, ["test.tar"]) / "test.tar")
    assert scan.items[0].split == "train"
    assert "in spite of its name" in reasons(scan.warnings, "test.tar")


def test_a_cache_that_is_all_held_out_serves_nothing_for_training(src, cache, caplog):
    prebake.build(lay_out(src, ["validation-0.parquet", "test-0.parquet"]), cache, encoders=prebake.encoders.Pixels())
    assert [len(prebake.open(cache, split)) for split in ("train", "val", "test")] == [0, 1, 1]
    assert "no train rows, only val (1), test (1)" in caplog.text
    with pytest.raises(prebake.InputError, match="no train rows"):
        prebake.Loader(prebake.open(cache), 1)


@pytest.mark.parametrize(
    "names", [["flux_dev_00001_.png", "test_00001_.png"], ["a_train_at_night.png", "a_test_tube.png", "a_cat.png"]]
)
def test_files_that_sound_like_splits(src, names):
    assert set(splits(lay_out(src, names)).values()) == {"train"}


@pytest.mark.parametrize(
    ("train", "held_out", "split"), [("train", "train/val", "val"), ("trainval", "held_out", "test")]
)
@pytest.mark.parametrize("wanted", [True, False])
def test_classes_are_found_below_the_splits_whether_or_not_those_are_wanted(src, train, held_out, split, wanted):
    names = [f"{folder}/{label}/a.png" for folder in (train, held_out) for label in ("cat", "dog")]
    scan = scanned(Folder(lay_out(src, [*names, "unlabeled/a.png"]), splits=wanted))
    assert scan.classes == ["cat", "dog"]
    found = [(scan.by_id[name].split, scan.by_id[name].label) for name in [*names, "unlabeled/a.png"]]
    held = split if wanted else "train"
    assert found == [("train", 0), ("train", 1), (held, 0), (held, 1), ("train", None)]


def test_a_shard_outside_the_splits_gets_a_warning(src):
    scan = scanned(lay_out(src, ["train/0.parquet", "test/0.parquet", "extra/0.parquet"]))
    assert "used for training" in reasons(scan.warnings, "extra/0.parquet")


def test_a_split_that_only_late_samples_state(cache):
    samples = [{"image": png(0), "n": at} | ({"split": "test"} if at else {}) for at in [0] * 120 + [1]]
    assert list(splits(Dataset(samples)).values()) == ["train"] * 120 + ["test"]
    assert "nothing to train on" in reasons(prebake.build(Dataset(samples[-1:]), cache).warnings, "train")


def test_a_split_column(src):
    columns = {"file_name": ["a.png", "b.png", "c.png", "d.png"], "Split": ["train", "Validation", "eval", "restval"]}
    write_parquet(lay_out(src, columns["file_name"]) / "metadata.parquet", columns)
    assert list(splits(src).values()) == ["train", "val", "test", "train"]
    assert "restval" in reasons(scanned(src).warnings, "Split")
    assert set(splits(Folder(src, splits=False)).values()) == {"train"}
    shard = write_parquet(src / "x" / "0.parquet", columns | {"image": [png(0)] * 4})
    samples = [{"image": png(0), "split": name} for name in columns["Split"]]
    for source in (shard, Dataset(samples)):
        assert list(splits(source).values()) == ["train", "val", "test", "train"]
