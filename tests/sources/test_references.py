"""Where references come from. Each picture is known by its seed."""

import io
import json

import pytest
from PIL import Image
from support.archives import png, write_parquet, write_tar
from support.files import cli, noise, planes, put, reasons, rows

import prebake
from prebake import InputError, encoders, sources
from prebake.sources.base import References

SEEDS = {planes(noise(seed, (16, 16))).numpy().tobytes(): seed for seed in range(20)}


def wanting(references):
    """Pixels, as the encoders of a family that takes references unasked."""
    return type("Pixels", (encoders.Pixels,), {"_references": references})()


@pytest.fixture
def found(cache):
    """Each row's picture and then its references."""

    def build(source, references=References.NONE):
        build.report = prebake.build(source, cache, encoders=wanting(references), max_rejected=1)
        return {
            id: [SEEDS[values.numpy().tobytes()] for name, values in row.items() if name.endswith("pixels")]
            for id, row in rows(cache).items()
        }

    return build


def pictures(folder, seeds):
    for name, seed in seeds.items():
        put(folder / name, seed, (16, 16))
    return folder


class TestFolders:
    def test_by_stem_and_then_by_number(self, found, src, tmp_path):
        pictures(src, {"a.png": 0, "b.png": 1, "b_1.png": 2, "sub/é.png": 3})
        names = {
            "a_10.png": 6,
            "a_2.bmp": 5,
            "a.png": 4,
            "b_0002.png": 7,
            "b_1.png": 8,
            "sub/e\u0301.png": 9,
            "z.png": 9,
        }
        source = sources.Folder(src, references=pictures(tmp_path / "inputs", names))
        assert found(source) == {"a.png": [0, 4, 5, 6], "b.png": [1, 7], "b_1.png": [2, 8], "sub/é.png": [3, 9]}
        assert dict(found.report.warnings) == {
            "b_1.png": "its reference b_1.png could also be one of b's. Rename one of the two",
            "z.png": "ignored: in the references folder, but no picture has its stem",
        }

    def test_several_folders_keep_their_order_and_none_takes_anothers_place(self, found, src, cache):
        pictures(
            src, {"a.png": 0, "b.png": 1, "c.png": 2, "who/a.png": 3, "who/b.png": 4, "how/a.png": 5, "how/c.png": 6}
        )
        assert found(sources.Folder(src, references=[src / "who", src / "how"])) == {
            "a.png": [0, 3, 5],
            "b.png": [1, 4],
        }
        assert found.report.warnings == [("b.png", "it has no reference in how/")]
        assert found.report.rejected == [
            ("c.png", "it has no reference in who/, so the one in how/ would take that place")
        ]
        flags = ["--references", src / "who", "--references", src / "how", "--max-rejected", 1, "--json"]
        assert json.loads(cli("build", src, cache, "--pixels", *flags).stdout)["snapshot"] == found.report.snapshot

    @pytest.mark.parametrize("first", [0, 1])
    def test_a_number_that_others_have_is_missed(self, found, src, first):
        names = {f"in/a_{first}.png": 4, f"in/a_{first + 1}.png": 5, f"in/b_{first + 1}.png": 6, f"in/c_{first}.png": 7}
        pictures(
            src, {"a.png": 0, "b.png": 1, "c.png": 2, "d.png": 3, "in/d.png": 8, f"in/d_{first + 1}.png": 9} | names
        )
        assert found(sources.Folder(src, references=src / "in")) == {
            "a.png": [0, 4, 5],
            "c.png": [2, 7],
            "d.png": [3, 8, 9],
        }
        assert f"it has no reference _{first} in in/" in reasons(found.report.rejected, "b.png")

    @pytest.mark.parametrize(("folder", "about"), [("references", "references/"), ("control", "control")])
    def test_a_model_that_can_do_without_says_what_it_does_not_take(self, found, src, folder, about):
        pictures(src, {"a.png": 0, f"{folder}/a.png": 1})
        assert found(src, References.NAMED)["a.png"] == [0]
        assert "--references" in reasons(found.report.warnings, about)

    def test_among_the_pictures(self, found, src):
        pictures(src, {"a.png": 0, "a_0.png": 1, "a_1.png": 2, "b_7.png": 3})
        assert found(sources.Folder(src, references=src)) == {"a.png": [0, 1, 2], "b_7.png": [3]}

    def test_one_file_for_all(self, found, src):
        pictures(src, {"a.png": 0, "b.png": 1, "logo.png": 2})
        assert found(sources.Folder(src, references=src / "logo.png")) == {"a.png": [0, 2], "b.png": [1, 2]}

    def test_two_files_of_one_stem_are_ambiguous(self, found, src):
        pictures(src, {"a.png": 0, "b.png": 1, "in/a.png": 2, "in/a.bmp": 3, "in/b.png": 4})
        assert list(found(sources.Folder(src, references=src / "in"))) == ["b.png"]
        assert "could be a.bmp or a.png" in reasons(found.report.rejected, "a.png")

    @pytest.mark.parametrize(
        "names", [("control/a_0.png", "control/b.png"), ("images/a-condlabel.png", "images/b-condlabel.png")]
    )
    def test_a_model_that_needs_them_finds_the_usual_places(self, found, src, names):
        pictures(src, {"images/a.png": 0, "images/b.png": 1, names[0]: 2, names[1]: 3})
        assert found(src, References.ALL) == {"images/a.png": [0, 2], "images/b.png": [1, 3]}

    def test_coco_takes_them_too(self, shared, tmp_path, cache):
        put(tmp_path / "inputs" / "000000000790.png", 0, (16, 16))
        flags = ["--size", 16, "--references", tmp_path / "inputs"]
        assert cli("build", shared / "coco", cache, "--pixels", *flags).exit_code == 0
        (row,) = [row for row in prebake.open(cache) if "reference_0_pixels" in row]
        assert ("mask" in row, bool(row["caption"])) == (True, True)

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"references": "gone"}, "do not exist"),
            ({"references": "other"}, "no reference matches a picture"),
            ({"references": "notes.txt"}, "neither a folder of references nor a picture"),
            ({"reference_columns": ["x"]}, "no table"),
            ({"reference_columns": ["x"], "references": "other"}, "only one of the two"),
        ],
    )
    def test_a_wrong_call_is_refused(self, found, src, tmp_path, monkeypatch, options, words):
        monkeypatch.chdir(pictures(tmp_path, {"src/a.png": 0, "other/z.png": 1}))
        (tmp_path / "notes.txt").touch()
        with pytest.raises(InputError, match=words):
            found(sources.Folder(src, **options))


TABLES = {
    "metadata.jsonl": '{"image": "a.png", "edit_image": ["x.png", "y.png"], "prompt": "p"}\n'
    '{"image": "b.png", "edit_image": "y.png", "prompt": "q"}',
    "metadata.csv": "image_path,control_path_10,Control Path 2,caption\na.png,y.png,x.png,p\nb.png,,y.png,q",
    "metadata.tsv": "file_name\treferences\ttext\na.png\t['x.png', 'y.png']\tp\nb.png\t[\"y.png\"]\tq",
}


class TestTables:
    @pytest.fixture(autouse=True)
    def files(self, src):
        pictures(src, {"a.png": 0, "b.png": 1, "x.png": 2, "y.png": 3})

    @pytest.mark.parametrize("name", TABLES)
    def test_usual_columns_for_a_model_that_takes_references(self, found, src, cache, name):
        (src / name).write_text(TABLES[name])
        assert found(src, References.NAMED) == {"a.png": [0, 2, 3], "b.png": [1, 3]}
        assert ([row["caption"] for row in prebake.open(cache)], found.report.warnings) == (["p", "q"], [])
        assert found(sources.Folder(src, references=False), References.NAMED)["a.png"] == [0]
        assert found(src)["a.png"] == [0]

    def test_named_columns_in_their_order_and_a_row_for_each_pairing(self, found, src):
        (src / "metadata.csv").write_text(
            "file_name,who,how,text\na.png,x.png,y.png,p\na.png,,b.png,q\nb.png,,gone.png,r\nx.png,y.png,,s"
        )
        assert found(sources.Folder(src, reference_columns=["how", "who"])) == {"a.png": [0, 3, 2], "a.png (2)": [0, 1]}
        assert reasons(found.report.rejected, "b.png").startswith("its reference_0, gone.png: it cannot be read")
        assert reasons(found.report.rejected, "x.png").endswith("it has no how, so its who would take that place")
        with pytest.raises(InputError, match="no column 'whom'"):
            found(sources.Folder(src, reference_columns=["whom"]))

    def test_an_address_of_where_a_picture_came_from_is_none(self, found, src):
        (src / "metadata.csv").write_text("file_name,reference,text\na.png,https://example.invalid/1.jpg,p")
        assert found(src, References.NAMED)["a.png"] == [0]

    def test_one_outside_the_source_is_not_opened(self, found, src, tmp_path):
        put(tmp_path / "secret.png", 4, (16, 16))
        (src / "metadata.csv").write_text("file_name,edit_image\na.png,../secret.png\nb.png,x.png")
        assert found(src, References.NAMED)["b.png"] == [1, 2]
        assert "--allow-outside" in reasons(found.report.rejected, "a.png")


class TestContainers:
    def test_tars(self, found, src):
        members = {
            "a.png": 0,
            "a.reference_1.png": 2,
            "a.reference_0.png": 1,
            "b.reference_0.png": 4,
            "b.target.png": 3,
        }
        members |= {"c.png": 5, "c.reference_1.png": 6}
        tar = write_tar(src / "a.tar", {name: png(seed) for name, seed in members.items()})
        assert found(tar, References.NAMED) == {"a": [0, 1, 2], "b": [3, 4]}
        assert found.report.rejected == [("c", "it has no reference_0, so its reference_1 would take that place")]
        assert found(sources.WebDataset(tar, reference_columns=["reference_1"]))["a"] == [0, 2]
        with pytest.raises(InputError, match=r"KEY\.style\.png"):
            found(sources.WebDataset(tar, reference_columns=["style"]))

    @pytest.mark.parametrize("wrap", [png, lambda seed: {"bytes": png(seed), "path": None}])
    def test_parquet_with_columns_or_lists(self, found, src, wrap):
        by_row = [[5, 6], [], [7], [8, 5], None]
        targets = {"image": list(map(wrap, range(5))), "prompt": list("abcde")}
        columns = {
            f"control_image_{n}": [wrap(own[n]) if len(own or ()) > n else None for own in by_row] for n in (1, 0)
        }
        for given in (columns, {"edit_images": [own and list(map(wrap, own)) for own in by_row]}):
            file = write_parquet(src / "a.parquet", given | targets)
            assert list(found(file, References.NAMED).values()) == [
                [row, *(own or ())] for row, own in enumerate(by_row)
            ]
            assert found.report.warnings == []

    def test_the_usual_names_of_edit_data_sets(self, found, src):
        for before, after in (("input_image", "edited_image"), ("source_img", "target_img"), ("control", "image")):
            file = write_parquet(src / "a.parquet", {before: [png(1)], after: [png(0)]})
            assert list(found(file, References.ALL).values()) == [[0, 1]]
        file = write_parquet(src / "a.parquet", {"original_image": [png(1)], "edit_image": [png(0)]})
        with pytest.raises(InputError, match="not clear which of original_image, edit_image"):
            found(file, References.ALL)
        source = sources.Parquet(file, image_column="edit_image", reference_columns=["original_image"])
        assert list(found(source).values()) == [[0, 1]]

    def test_a_plain_control_stays_one_and_any_layout_can_go_without(self, found, src, cache):
        file = write_parquet(
            src / "a.parquet", {"image": [png(0)], "control_image": [png(1)], "control_image_2": [png(2)]}
        )
        assert list(found(file, References.NAMED).values()) == [[0]]
        assert cli("build", file, cache, "--pixels", "--references", "none").exit_code == 0
        assert "--reference-column" in cli("build", file, cache, "--pixels", "--references", src).stderr

    def test_a_data_sets_bad_cell_costs_only_its_row(self, found):
        cells = [png(9), float("nan"), [png(9), None], planes(noise(9, (16, 16))), "a.png"]
        samples = [{"image": png(row), "r": cell} for row, cell in enumerate(cells)] + [{"image": png(5)}]
        assert list(found(sources.Dataset(samples, reference_columns=["r"])).values()) == [
            [0, 9],
            [1],
            [2, 9],
            [3, 9],
            [5],
        ]
        assert "must be a PIL image" in reasons(found.report.rejected, "4")
        with pytest.raises(InputError, match="No sample has a usable picture under s"):
            found(sources.Dataset(samples, reference_columns=["s"]))
        unasked = sources.Dataset([{"image": png(0), "reference_0": png(1)}])
        assert found(unasked) == {"0": [0]}

    def test_a_data_set_whose_version_is_known_is_still_read_anew_for_them(self, found):
        def picture(seed):
            return Image.open(io.BytesIO(png(seed)))

        samples = [{"refs": [picture(2), picture(3)], "image": picture(0)}, {"refs": None, "image": picture(1)}]
        assert found(sources.Dataset(samples, "1", reference_columns=["refs"])) == {"0": [0, 2, 3], "1": [1]}
        samples[0]["refs"] = picture(2)
        assert found(sources.Dataset(samples, "2")) == {"0": [0], "1": [1]}
        assert found(sources.Dataset(samples, "2"), References.NAMED) == {"0": [0, 2], "1": [1]}
