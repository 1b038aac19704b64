"""Ordinary data sets that invite a wrong reading."""

import pytest
from support.archives import png, scanned, write_tar
from support.files import cli, put, reasons

from prebake.media.limits import Unusable
from prebake.sources import Folder
from prebake.sources.captions.delimited import parse_delimited

MOVED = "file_name,text\n/gone/setA/1.png,A1\n/gone/setB/1.png,B1\n/gone/setB/2.png,B2"


def lay_out(root, *names):
    for number, name in enumerate(names):
        put(root / name, number, (8, 8))
    return root


@pytest.mark.parametrize(("root", "table"), [("", ""), ("", "setA"), ("setA", "setA")])
def test_another_folders_rows_are_not_matched_by_their_last_part(src, root, table):
    (lay_out(src, "setA/1.png", "setA/2.png") / table / "metadata.csv").write_text(MOVED)
    scan = scanned(src / root)
    assert list(scan.captions.values()) == [["A1"], []]
    assert "no such picture" in reasons(scan.warnings, "/gone/setB/2.png")


def test_rival_folders_are_rejected(src):
    (lay_out(src, "1.png", "2.png") / "metadata.csv").write_text(MOVED)
    scan = scanned(src)
    assert list(scan.captions.values()) == [[], []]
    assert "could be those of" in reasons(scan.rejected, "/gone/setB/2.png")


def test_a_missing_mask_is_not_its_own_picture(src):
    (lay_out(src, "a.png") / "metadata.csv").write_text("file_name,mask_path\n/gone/a.png,/gone/masks/a.png")
    with pytest.raises(FileNotFoundError):
        scanned(src).items[0].inputs["mask"].load()


@pytest.mark.parametrize(
    "row", ['a.png,"a cat",0.93,train', "a.png,a cat,0.93,train", "a.png\ta cat\tx\ttrain", "a.png, a cat, 1, train"]
)
def test_columns_without_a_header(row):
    (record,) = parse_delimited(row)
    assert (record["caption"], record["column_4"]) == ("a cat", "train")


@pytest.mark.parametrize("text", ["a.png,cat,train", "a.png,a cat, asleep,1\nb.png,a dog,2", "a.png\ta b\tc d"])
def test_unsure_columns_need_a_header(text):
    with pytest.raises(Unusable, match="Add a header"):
        parse_delimited(text)


@pytest.mark.parametrize("header", ["", "file_name,caption\n"])
@pytest.mark.parametrize("caption", ["a crowd of 10,000 people", "Paris, 1920", 'one,  two, "three"', "猫, 犬"])
def test_an_unquoted_caption_stays_as_typed(header, caption):
    assert parse_delimited(f"{header}a.png,{caption}\n") == [{"file_name": "a.png", "caption": caption}]


def test_a_quoted_caption_is_not_joined_to_what_follows(src):
    (lay_out(src, "a.png", "b.png") / "metadata.csv").write_text('file_name,text\na.png,"a cat",1\nb.png,x,y')
    scan = scanned(src)
    assert scan.captions == {"b.png": ["x,y"]}
    assert "3 values for 2 columns" in reasons(scan.rejected, "a.png")


@pytest.mark.parametrize("form", ["{0}.png\t{1}", "{1}\t{0}.png", "{0}\t{1}"])
def test_an_open_quote_swallows_no_rows(form):
    captions = ['"an open quote', "plain", 'a record, 12"']
    header = "text\tfile_name" if form.startswith("{1}") else "file_name\ttext"
    text = "\n".join([header, *(form.format(*pair) for pair in zip("abc", captions, strict=True))])
    assert [record["text"] for record in parse_delimited(text)] == captions


def test_an_open_quote_among_commas_is_an_error():
    with pytest.raises(Unusable, match="line 1 has a stray"):
        parse_delimited('a.png,"open\nb.png,plain\nc.png,12"')
    assert parse_delimited('a.png,"one\ntwo, three"')[0]["caption"] == "one\ntwo, three"


def test_a_guessed_column_yields_to_caption_files(src):
    (lay_out(src, "a.png", "b.png") / "metadata.csv").write_text("file_name,photographer\na.png,Ann\nb.png,Bo")
    (src / "README.txt").write_text("no caption")
    assert scanned(src).captions == {"a.png": ["Ann"], "b.png": ["Bo"]}
    (src / "a.txt").write_text("a cat")
    scan = scanned(src)
    assert (scan.captions, scan.items[0].metadata) == ({"a.png": ["a cat"], "b.png": []}, {"photographer": "Ann"})
    assert scanned(Folder(src, caption_column="photographer")).captions["a.png"] == ["Ann"]


@pytest.mark.parametrize("classes", [None, True, ["cat", "dog"]])
@pytest.mark.parametrize(
    ("folder", "loose"), [("train/", ["test/x.png", "test/y.png", "test/z.png"]), ("", ["preview.png"])]
)
def test_unlabelled_pictures_leave_the_others_their_labels(src, classes, folder, loose):
    labels = {f"{folder}cat/a.png": 0, f"{folder}dog/b.png": 1} | dict.fromkeys(loose)
    scan = scanned(Folder(lay_out(src, *labels), classes=classes))
    assert ({item.id: item.label for item in scan.items}, scan.rejected) == (labels, [])
    assert "-1" in reasons(scan.warnings, loose[0])


def test_a_few_pictures_in_folders_make_no_classes(src):
    scan = scanned(lay_out(src, "1.png", "2.png", "3.png", "old/4.png", "new/5.png"))
    assert scan.classes == []
    assert "--classes" in reasons(scan.warnings, "label")


def test_pictures_that_share_a_key_are_rejected(src, cache):
    members = {f"shot.{at}.png": png(at) for at in range(4)} | {"a.depth.png": png(4), "a.png": png(5)}
    scan = scanned(write_tar(src / "a.tar", members))
    assert [id for id, _ in scan.rejected] == ["shot.1.png", "shot.2.png", "shot.3.png"]
    assert [id for id, _ in scan.warnings] == ["a.depth.png"]
    assert cli("build", src / "a.tar", cache, "--pixels", "--strict").exit_code == 1
