import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.archives import scanned, write_parquet
from support.files import cli, put, reasons
from support.functions import colour

import prebake
from prebake import InputError
from prebake.media.text import decode_text
from prebake.sources import Folder
from prebake.sources.captions.delimited import parse_delimited
from prebake.sources.captions.json_text import nesting, parse_json

EXPECTED = {"a.png": ["NA"], "sub/b.png": ["café, au lait"], "sub/c.png": ["007"]}


@pytest.fixture
def root(src):
    for number, name in enumerate(EXPECTED):
        put(src / name, number, (8, 8))
    return src


TABLES = {
    "plain": 'file_name,text\na.png,NA\nsub/b.png,"café, au lait"\nsub/c.png,007\n',
    "semicolons": "sep=;\r\n File Name ;Caption;\r\na.png;NA;\r\n;;\r\nsub\\b.png;café, au lait;\r\n./sub/c.png;007;",
    "tabs": "prompt\tImage\rNA\ta.png\rcafé, au lait\tsub/b.png\r007\tsub/c.png\r",
    "title": 'My export, 2026\n\nfile_name,text\n\na.png,NA\nsub/b.png,"café, au lait"\nfile_name,text\nsub/c.png,007',
    "no header": "a.png|NA\nsub/b.png|café, au lait\nsub/c.png|007",
    "no header, unquoted": "a.png,NA\nsub/b.png,café, au lait\nsub/c.png,007",
    "other names": 'Bild,Beschreibung\nA.PNG,NA\nb.png,"café, au lait"\nsub/c,007',
    "another machine": 'file_name,text\nD:\\x\\a.png,NA\n/gone/away/sub/b.png,"café, au lait"\nsub/c.png,007',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", TABLES)
def test_tables_as_people_save_them(root, form, encoding):
    (root / "metadata.csv").write_bytes(TABLES[form].encode(encoding))
    scan = scanned(root)
    assert scan.captions == EXPECTED
    assert len(scan.warnings) == (encoding == "cp1252")
    assert any("metadata.csv" in note for note in scan.notes)


RECORDS = [{"file_name": name, "text": texts[0]} for name, texts in EXPECTED.items()]
DOCUMENTS = {
    "metadata.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "captions.json": json.dumps(EXPECTED, indent=1),
    "names.json": json.dumps({name: texts[0] for name, texts in EXPECTED.items()}),
    "kohya.json": json.dumps({name[:-4]: {"caption": texts[0]} for name, texts in EXPECTED.items()}),
    "musubi.jsonl": "\n".join(json.dumps({"image_path": name, "caption": text}) for name, (text,) in EXPECTED.items()),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lines.txt": "NA\r\ncafé, au lait\r\n007\r\n\r\n",
    "table.txt": TABLES["plain"],
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_caption_files(root, name):
    (root / name).write_bytes(DOCUMENTS[name].encode("utf-8-sig"))
    scan = scanned(Folder(root, root / name))
    assert (scan.captions, scan.warnings, scan.rejected) == (EXPECTED, [], [])


def test_parquet_a_dict_and_a_function(root):
    assert (
        scanned(Folder(root, {"a": "NA", "sub/b.png": ["café, au lait"], root / "sub/c.png": "007"})).captions
        == EXPECTED
    )
    assert scanned(Folder(root, EXPECTED.get)).captions == EXPECTED
    write_parquet(root / "metadata.parquet", {"file_name": list(EXPECTED), "text": list(EXPECTED.values())})
    assert scanned(root).captions == EXPECTED


def test_split_folders_have_their_own_tables_and_other_columns_are_kept(src, cache):
    for split in ("train", "validation", "test"):
        put(src / split / "a.png", len(split))
        table = f"file_name;text;score;code;ok;label;id\na.png;{split};0,5;007;TRUE;{split[:2]};1"
        (src / split / "metadata.csv").write_text(table)
    assert prebake.build(src, cache, encoders=colour()).splits == {"train": 1, "val": 1, "test": 1}
    opened = prebake.open(cache, "val")
    (batch,) = prebake.Loader(opened, 1, columns=["caption", "score", "code", "ok", "label", "meta_id"])
    assert (batch["caption"], batch["code"]) == (["validation"], ["007"])
    assert [batch[name].item() for name in ("score", "ok", "meta_id")] == [0.5, True, 1]
    assert opened.classes[batch["label"]] == "va"


def test_gaps_among_numbers_and_spellings_of_a_label(root):
    lines = ["file_name,text,score,label", "a.png,x,#DIV/0!,café", "sub/b.png,x,2,cafe\u0301", "sub/c.png,x,n/a,Café."]
    (root / "metadata.csv").write_text("\n".join(lines), encoding="utf-8")
    scan = scanned(root)
    assert [(item.metadata["score"], item.label) for item in scan.items] == [(None, 1), (2, 1), (None, 0)]
    assert "two classes" in reasons(scan.warnings, "label")


def test_rows_without_files_and_files_without_rows_are_both_reported(root):
    (root / "metadata.csv").write_text("file_name,text\na.png,one\na.png,two\ngone.png,x\nsub/b.png,")
    scan = scanned(root)
    assert scan.captions == {"a.png": ["one", "two"], "sub/b.png": [], "sub/c.png": []}
    assert "no such picture" in reasons(scan.warnings, "gone.png")
    assert "no row" in reasons(scan.warnings, "sub/c.png")


def test_a_row_that_cannot_be_trusted_is_rejected(root):
    put(root / "other" / "c.png", 9)
    (root / "metadata.csv").write_text("file_name,text,n\na.png,one, two,3\nc.png,x,1\nsub/b.png,fine,2")
    scan = scanned(root)
    assert "line 2 has 4 values for 3 columns" in reasons(scan.rejected, "a.png")
    assert "could be" in reasons(scan.rejected, "c.png")


def test_a_table_can_name_controls_and_its_caption_column(root):
    record = {"file_name": "a.png", "control_path": "sub/b.png", "short": "s", "long": "l"}
    (root / "metadata.jsonl").write_text(json.dumps(record))
    assert "--caption-column" in reasons(scanned(root).warnings, "metadata.jsonl")
    scan = scanned(Folder(root, caption_column="Long"))
    assert scan.captions == {"a.png": ["l"], "sub/c.png": []}
    assert scan.items[0].inputs["control"].load() == (root / "sub" / "b.png").read_bytes()


@pytest.mark.parametrize("spelling", ["../secret.png", "sub/../../secret.png", "..\\secret.png", "{}/secret.png"])
def test_a_path_never_leads_outside_unless_allowed(root, tmp_path, spelling):
    name = spelling.format(put(tmp_path / "secret.png", 9).parent)
    records = [{"file_name": name, "text": "x"}, {"file_name": "a.png", "control_path": name}]
    (root / "metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    scan = scanned(root)
    assert list(scan.by_id) == ["sub/b.png", "sub/c.png"]
    assert ["allow_outside" in reason for _, reason in scan.rejected] == [True, True]
    assert len(scanned(Folder(root, allow_outside=True)).items) == 4


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", 'file_name,text\na.png,"open\nsub/b.png,x', "line 2 has a stray or unclosed quote"),
        ("a.csv", "file_name,text,Text\na.png,x,y", "two columns"),
        ("a.csv", "x,y\n1,2", "no column names the pictures"),
        ("a.csv", "file_name,text\nz.png,x", "names no picture"),
        ("a.csv", "PK\3\4", "Save it as CSV"),
        ("a.csv", "", "empty"),
        ("a.jsonl", '{"file_name": "a.png"}\n{"file_name": oops}', "line 2"),
        ("a.json", '{"a.png": "x", "a.png": "y"}', "twice"),
        ("a.json", '["x", "y", "z"]', "must map names"),
        ("a.parquet", "nonsense", r"a\.parquet"),
        ("a.txt", "one\ntwo", "2 lines for 3 pictures"),
        ("a.txt", "1\n2\n3\n4", "4 lines for 3 pictures"),
    ],
)
def test_a_wrong_caption_file_names_its_cause(root, tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=words):
        scanned(Folder(root, tmp_path / name))


def test_the_order_of_lines_is_stated_where_it_matters(src, cache, tmp_path):
    for name in ("1", "2", "10"):
        put(src / f"{name}.png", int(name))
    (tmp_path / "lines.txt").write_text("image, tag\n\nthird\u2028line\n", "utf-8")
    for flags, order in (([], ["1", "2", "10"]), (["--line-order", "string"], ["1", "10", "2"])):
        result = cli("build", src, cache, "--pixels", "--captions", tmp_path / "lines.txt", *flags)
        assert f"so line 2 is {order[1]}.png's" in result.stderr
        found = {row["id"][:-4]: row["caption"] for row in prebake.open(cache)}
        assert [found[name] for name in order] == ["image, tag", "", "third\u2028line"]


texts = st.text(
    st.characters(codec="utf-8", exclude_characters=[*map(chr, [*range(9), *range(13, 32), 127]), "\ufeff"]),
    max_size=20,
)


@given(
    st.lists(st.tuples(texts, texts), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_that_csv_writes_reads_back(cells, delimiter, end, quoting, encoding):
    file = io.StringIO()
    table = [("file_name", "text", "note"), *((f"{at}.png", *pair) for at, pair in enumerate(cells))]
    csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(table)
    found = parse_delimited(decode_text(file.getvalue().encode(encoding))[0])
    assert [tuple(record.values()) for record in found] == [tuple(map(str.strip, row)) for row in table[1:]]


tricky = st.text('[]{}"\\a', max_size=6)


@given(st.recursive(tricky, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky, inner, max_size=3)))
def test_nesting_is_measured_outside_strings(value):
    def depth(each):
        return (
            0
            if isinstance(each, str)
            else 1 + max(map(depth, each.values() if isinstance(each, dict) else each), default=0)
        )

    assert nesting(parse_json(json.dumps(value))) == depth(value)


def test_metadata_deeper_than_arrow_can_hold_comes_back_whole(src, cache):
    put(src / "a.png", 0)
    (src / "metadata.jsonl").write_text('{"file_name": "a.png", "x": ' + "[" * 99 + "]" * 99 + "}")
    prebake.build(src, cache, encoders=colour())
    (value,) = prebake.open(cache).table["x"].to_pylist()
    assert json.dumps(value) == "[" * 99 + "]" * 99
