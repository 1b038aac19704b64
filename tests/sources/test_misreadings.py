"""Ordinary data sets that invite a wrong reading."""

import json

import pytest
from support.archives import png, scanned, write_parquet, write_tar
from support.files import cli, put, reasons, rows
from support.videos import film

from prebake import InputError
from prebake.media.limits import Unusable
from prebake.sources import Folder, Parquet
from prebake.sources.captions import files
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


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"")
    return root


@pytest.mark.parametrize(("names", "prompts"), [("videos.txt", "prompts.txt"), ("video.txt", "caption.txt")])
@pytest.mark.parametrize("given", ["detected", "named", "named, from the videos' folder"])
def test_a_list_of_videos_orders_the_prompts(src, names, prompts, given):
    touch(src, "videos/zebra.mp4", "videos/ant.mp4", "videos/bee.mp4")
    (src / names).write_bytes(b"\xef\xbb\xbfvideos\\zebra.mp4\r\nvideos/bee.mp4 \r\nvideos/ant.mp4\r\n\r\n")
    (src / prompts).write_text("zebra\n\nant\n")
    root = src / "videos" if "folder" in given else src
    scan = scanned(Folder(root, None if given == "detected" else src / prompts))
    found = {id.removeprefix("videos/"): captions for id, captions in scan.captions.items()}
    assert (found, scan.warnings) == ({"zebra.mp4": ["zebra"], "ant.mp4": ["ant"], "bee.mp4": []}, [])


def test_lists_that_disagree_are_refused(src):
    (touch(src, "a.mp4", "b.mp4") / "videos.txt").write_text("a.mp4\nb.mp4")
    (src / "prompts.txt").write_text("only one")
    with pytest.raises(InputError, match=r"1 line, and videos\.txt names 2 files"):
        scanned(src)


def test_first_frames_beside_a_list_of_videos_are_no_rows(src):
    touch(src, "a.mp4", "first/a.png")
    for name, text in {"videos.txt": "a.mp4", "images.txt": "first/a.png", "prompts.txt": "a cat"}.items():
        (src / name).write_text(text)
    scan = scanned(src)
    assert scan.captions == {"a.mp4": ["a cat"]}
    assert "images.txt" in reasons(scan.warnings, "first/a.png")


def test_caption_files_may_have_the_names_of_lists(src):
    touch(src, "video.mp4", "prompt.png")
    (src / "video.txt").write_text("a film")
    (src / "prompt.txt").write_text("a prompt")
    assert scanned(src).captions == {"prompt.png": ["a prompt"], "video.mp4": ["a film"]}


@pytest.mark.parametrize("value", ["before.png", ["before.png", "gone.png"]])
@pytest.mark.parametrize("column", ["edit_image", "control_path_1", "reference"])
def test_files_that_a_row_names_are_no_rows(src, column, value):
    lay_out(src, "after.png", "before.png", "other.png", "unlisted.png")
    records = [{"image": "other.png", "prompt": "x", column: "after.png"}, {"image": "after.png", column: value}]
    (src / "metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    scan = scanned(src)
    assert list(scan.by_id) == ["after.png", "other.png", "unlisted.png"]
    assert column in reasons(scan.warnings, "before.png")
    assert scan.by_id["after.png"].metadata[column] == value


@pytest.mark.parametrize("column", ["control_video", "control_path_0"])
def test_a_tables_controls_under_other_trainers_names(src, column):
    (touch(src, "a.mp4", "edges.mp4") / "metadata.csv").write_text(f"video,prompt,{column}\na.mp4,a town,edges.mp4")
    (item,) = scanned(src).items
    assert (item.id, item.inputs["control"].path) == ("a.mp4", str(src / "edges.mp4"))


def test_a_table_with_a_column_of_pictures_and_one_of_videos(src, cache):
    film(lay_out(src, "first.png", "b.png") / "a.mp4", 2)
    (src / "metadata.csv").write_text("image,video,prompt\nfirst.png,a.mp4,moving\nb.png,,still")
    for flags, target in (([], "first.png"), (["--frames", 2], "a.mp4")):
        result = cli("build", src, cache, "--pixels", "--size", 8, *flags)
        assert {id: row["caption"] for id, row in rows(cache).items()} == {target: "moving", "b.png": "still"}
        assert ("give --frames" in result.stderr) == (not flags)


@pytest.mark.parametrize("through", ["", "set.toml"])
def test_one_target_with_two_controls_is_two_rows(src, through):
    pairs = [("c1.png", "make it red"), ("c2.png", "remove the hat"), ("c1.png", "turn it red")]
    lines = [json.dumps({"image_path": "t.png", "control_path": name, "caption": text}) for name, text in pairs]
    (lay_out(src, "t.png", "c1.png", "c2.png") / "metadata.jsonl").write_text("\n".join(lines))
    (src / "set.toml").write_text("[[datasets]]\nimage_jsonl_file = 'metadata.jsonl'")
    found = [(item.inputs["control"].path, item.captions) for item in scanned(src / through).items]
    assert found == [(str(src / "c1.png"), ("make it red", "turn it red")), (str(src / "c2.png"), ("remove the hat",))]


def test_a_caption_that_ends_like_a_files_name_stays_a_caption(src):
    (lay_out(src, "a.png", "b.png") / "metadata.csv").write_text("file_name,title\na.png,a cat\nb.png,Photo no. 1.264")
    assert scanned(src).captions == {"a.png": ["a cat"], "b.png": ["Photo no. 1.264"]}


@pytest.mark.parametrize(
    ("names", "prompts", "own"),
    [("a.png", "a sample prompt", "a cat"), ("1 a.png", "x\ny", ""), ("a.png", "a.png#0\ta cat", "")],
)
def test_lists_that_do_not_go_together_are_named_and_left(src, names, prompts, own):
    for name, text in {"images.txt": names, "prompts.txt": prompts, "a.txt": own}.items():
        (lay_out(src, "a.png") / name).write_text(text)
    scan = scanned(src)
    assert scan.captions == {"a.png": [own] if own else []}
    assert sorted(id for id, _ in scan.warnings) == ["images.txt", "prompts.txt"]


def test_other_trainers_working_folders_are_named_and_no_rows(src):
    folders = ["_controls/", "output/samples/", "wandb/"]
    lay_out(src, "a.png", "samples/b.png", *(f"{folder}a.depth.png" for folder in folders))
    scan = scanned(Folder(touch(src, "output/lora.safetensors"), classes=False))
    assert list(scan.by_id) == ["a.png", "samples/b.png"]
    assert all("working folder" in reasons(scan.warnings, folder) for folder in folders)


@pytest.mark.parametrize("stray", ["banner.png", "assets/preview.gif", "code.tar"])
@pytest.mark.parametrize("shard", ["train-0.parquet", "train-0.tar", "train-0.tgz"])
def test_a_stray_file_does_not_hide_the_shards(src, stray, shard):
    (src / "data").mkdir()
    if shard.endswith("parquet"):
        write_parquet(src / "data" / shard, {"image": [png(at) for at in range(3)]})
    else:
        write_tar(src / "data" / shard, {f"{at}.png": png(at) for at in range(3)})
    if stray.endswith("tar"):
        write_tar(src / stray, {})
    else:
        lay_out(src, stray)
    scan = scanned(src)
    assert len(scan.items) == 3
    assert stray.endswith("tar") or "ignored" in reasons(scan.warnings, stray)


def test_an_archive_of_the_pictures_does_not_hide_them(src):
    write_tar(lay_out(src, "a.png", "b.png") / "backup.tar", {"a.png": png(0), "b.png": png(1)})
    assert list(scanned(src).by_id) == ["a.png", "b.png"]
    write_tar(src / "backup.tar", {f"{at}.png": png(at) for at in range(5)})
    write_tar(src / "all.tgz", {f"pets/{name}.png": png(0) for name in "xyzab"})
    assert list(scanned(src).by_id) == ["a.png", "b.png"]
    (src / "all.tgz").unlink()
    (src / "a.txt").write_text("a cat")
    assert list(scanned(src).by_id) == ["a.png", "b.png"]


def test_a_caption_file_leaves_the_classes_their_labels(src):
    (lay_out(src, "cat/1.png", "dog/1.png") / "cat" / "1.txt").write_text("a cat")
    scan = scanned(src)
    assert (scan.classes, [item.label for item in scan.items]) == (["cat", "dog"], [0, 1])
    assert scan.captions["cat/1.png"] == ["a cat"]


@pytest.mark.parametrize(
    ("numbers", "labels", "classes"), [([900000, 7, -1], [1, 0, None], 2), ([999, 7, -1], [999, 7, None], 1000)]
)
def test_numbers_far_apart_name_classes(src, numbers, labels, classes):
    scan = scanned(write_parquet(src / "a.parquet", {"image": [png(at) for at in range(3)], "label": numbers}))
    assert ([item.label for item in scan.items], len(scan.classes)) == (labels, classes)
    assert [scan.classes[label] for label in labels[:2]] == list(map(str, numbers[:2]))
    assert bool(scan.warnings) == (classes == 2)


SCENE = {"scene": "a café", "style": {"light": "warm"}}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(SCENE, indent=2),
        json.dumps([SCENE], indent=0),
        '{"scene": "a cat",\n "style": "warm",}',
        f"```json\n{json.dumps(SCENE)}\n```",
        "<scene>\n<subject>a cat</subject>\n</scene>",
        "<subject>a cat</subject>\n<style>warm</style>",
        "subject:\n  - a cat\n  - a sofa",
        "# Scene\nA cat.",
        "**Subject:** a cat\n\n**Light:** warm",
        "Subject: a cat\nLight: warm",
    ],
)
def test_a_structured_caption_is_one_caption(src, text):
    (lay_out(src, "a.png") / "a.txt").write_bytes(text.replace("\n", "\r\n").encode())
    assert scanned(src).captions == {"a.png": [text]}
    assert scanned(write_tar(src / "a.tar", {"a.png": png(0), "a.txt": text})).captions == {"a": [text]}


@pytest.mark.parametrize(
    "lines",
    [
        ["{red|blue} car", "a {car|van}"],
        ["[trigger] a cat", "[trigger] a tabby"],
        ["<sks> dog", "a photo of <sks>"],
        ["1girl, smile, d:", "a girl"],
        ["short: a cat", "long: a tabby"],
        ["**sks** cat", "sks tabby"],
        ["[trigger, 1girl", "a girl"],
        ['{"scene": "a cat"}', '{"scene": "a tabby"}'],
    ],
)
def test_lines_that_only_look_structured_stay_alternatives(src, lines):
    (lay_out(src, "a.png") / "a.txt").write_text("\n".join(lines))
    assert scanned(src).captions == {"a.png": lines}


def test_an_object_in_a_tables_caption_column_is_one_caption(src):
    (lay_out(src, "a.png") / "metadata.jsonl").write_text(json.dumps({"file_name": "a.png", "caption": SCENE}))
    table = write_parquet(src / "x" / "a.parquet", {"image": [png(0)], "caption": [SCENE]})
    for source in (Folder(src), Parquet(table)):
        assert [item.captions for item in scanned(source).items] == [(json.dumps(SCENE, ensure_ascii=False),)]


@pytest.mark.parametrize("step", ["read_bytes", "parse_json_or_lines"])
def test_a_table_that_does_not_fit_in_memory_is_named(src, monkeypatch, step):
    def exhaust(_):
        raise MemoryError

    (lay_out(src, "a.png") / "metadata.jsonl").write_text('{"file_name": "a.png"}')
    monkeypatch.setattr(files, step, exhaust)
    with pytest.raises(InputError, match=r"metadata\.jsonl: it does not fit in memory"):
        scanned(src)


@pytest.mark.parametrize(("extension", "name"), [(".wd14.txt", "a.wd14.txt"), ("_tags.txt", "a_tags.txt")])
def test_a_caption_extension_of_several_parts(src, extension, name):
    (lay_out(src, "a.png") / name).write_text("tags")
    (src / "a.txt").write_text("other")
    assert scanned(Folder(src, caption_extension=extension)).captions == {"a.png": ["tags"]}


def test_content_decides_where_the_extension_is_unusual(src):
    for name in ("a.jpg_large", "b.php", "a.png.1", "a.png~", "clip.THM", "f.mjpeg"):
        (src / name).write_bytes(png(0))
    for name in ("c.download", "d.ts"):
        film(src / "x.mp4", 2).rename(src / name)
    (src / "code.ts").write_text("export const a = 1;")
    (src / "e.jxl").write_bytes(b"\xff\x0a" + bytes(30))
    scan = scanned(src)
    assert {id: type(item.inputs["image"]).__name__ for id, item in scan.by_id.items()} == {
        "a.jpg_large": "File",
        "b.php": "File",
        "c.download": "VideoFile",
        "d.ts": "VideoFile",
    }
    assert sorted(id for id, _ in scan.warnings) == ["a.png.1", "a.png~", "clip.THM", "code.ts", "e.jxl", "f.mjpeg"]
    assert "JPEG XL" in reasons(scan.warnings, "e.jxl")


def test_a_list_of_names_without_extensions(src):
    (touch(src, "a.mp4", "b.mp4") / "videos.txt").write_text("b\na")
    (src / "prompts.txt").write_text("bee\nant")
    assert scanned(Folder(src, src / "prompts.txt")).captions == {"a.mp4": ["ant"], "b.mp4": ["bee"]}
