"""Metadata comes back as it went in, from every source and through every way of reading."""

import enum
import json
import pickle
import random
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.archives import png, write_parquet, write_tar
from support.files import cli, fill

import prebake
from prebake import Loader, encoders, mix, sources
from prebake.builder import metadata as layout
from prebake.sources import base
from prebake.sources.captions.delimited import Cell, typed
from prebake.sources.captions.files import read_entries
from prebake.store.format import values as stored_values

PARIS = ZoneInfo("Europe/Paris")
NOON = datetime(2024, 7, 1, 12, 0, 0, 5)
NANOS = pd.Timestamp("2024-07-01 12:00:00.000000007")


def nested(levels, wrap=lambda value: [value]):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


def spelled(value, exact=True):
    """Equal only for equal types, decimal places and UTC offsets. NaN equals itself. Unless `exact`, 1 equals 1.0."""
    if isinstance(value, dict):
        return "dict", {repr(spelled(key)): spelled(member, exact) for key, member in value.items()}
    if isinstance(value, list):
        return [spelled(member, exact) for member in value]
    if not exact and type(value) is int and abs(value) <= 2**53:
        value = float(value)
    if isinstance(value, datetime):
        return value.isoformat(), "datetime"
    return type(value), value if isinstance(value, int | set) else str(value)


def samples(columns):
    rows = zip(*columns.values(), strict=True)
    return [{"x": torch.tensor(at), **dict(zip(columns, row, strict=True))} for at, row in enumerate(rows)]


def built(cache, columns):
    report = prebake.build(sources.Dataset(samples(columns)), cache)
    assert report.rejected == report.warnings == []
    return prebake.open(cache)


def loaded(cache, name, batch_size=2):
    batches = [batch[name] for batch in Loader(cache, batch_size, shuffle=False, columns=[name], prefetch=0)]
    return [value for batch in batches for value in (batch if isinstance(batch, list) else batch.tolist())]


def assert_gives(cache, name, values, exact=True):
    assert spelled(cache.table[name].to_pylist(), exact) == spelled(values, exact)
    assert spelled(loaded(cache, name), exact) == spelled(values, exact)


# With batches of two items, the last value of each is seen apart from the others.
IN_JSON = {
    "text_and_numbers": ["cat", "1984", 1984],
    "bools_and_ints": [True, False, 1],
    "bools_and_floats": [1.5, 0.0, True],
    "past_53_bits": [0.5, 1, 2**53 + 1],
    "past_63_bits": [1, 2, 2**63 + 5],
    "past_53_bits_in_a_list": [[3, 4], [], [2**53 + 1, 0.5]],
    "absent_or_none": [{"a": 1, "b": None}, {"a": 1, "b": 2}, {"a": 1}],
    "empties": [{}, None, []],
    "sparse_in_lists": [[{"a": 1}], [], [{"b": 2}, {}]],
    "like_a_tag": [{"$bytes": "AA=="}, '{"$date": 1}', {"$": {"$int": None}}],
    "surrogates": ["a", "é", "\ud83d"],
    "surrogate_key": [{"\udcff": 1}] * 3,
    "nan_and_text": [float("nan"), float("-inf"), "NaN"],
    "deep": [None, nested(98), nested(98, lambda value: {"$": value})],
    "just_past_arrow": [None, None, nested(61)],
}
ONLY_IN_PYTHON = {
    "keys": [{1: "a", "1": "b"}, {None: 0, 2.5: 1}, {(1, (2,)): 3, b"k": date(2024, 1, 1)}],
    "zones": [NOON, NOON.replace(tzinfo=UTC), NOON.replace(tzinfo=PARIS)],
    "offsets": [NOON.replace(tzinfo=timezone(timedelta(hours=hours))) for hours in (2, 2, -5)],
    "dates_and_datetimes": [date(2024, 1, 1), date(1, 1, 1), NOON],
    "places": [Decimal("1.5"), Decimal("1.5"), Decimal("1.50")],
    "odd_decimals": [Decimal("NaN"), Decimal("1E+3"), Decimal("1" * 90)],
    "others": [{1, "a"}, UUID(int=5), [b"\xff", time(1, 2, tzinfo=UTC), timedelta.max]],
    "nanoseconds_and_old": [datetime(1000, 1, 1), None, NANOS],
    "short_times": [timedelta(1), None, pd.Timedelta(-1500, "ns")],
    "enormous": [1, None, -(7**6000)],
    "deepest": [None, None, nested(100, lambda value: {1: value})],
}
TYPED = {
    "text_column": (pa.large_string(), ["a", None, ""]),
    "ids": (pa.int64(), [2**63 - 1, 2**53 + 1, -(2**63)]),
    "gaps": (pa.float64(), [float("nan"), None, 5.3]),
    "nothing": (pa.null(), [None] * 3),
    "lists": (pa.list_(pa.string()), [[], None, ["a", None]]),
    "records": (pa.struct({"b": pa.int64(), "a": pa.bool_()}), [{"b": 1, "a": None}, None, {"b": None, "a": True}]),
    "naive": (pa.timestamp("us"), [datetime.min, None, NOON]),
    "zoned": (pa.timestamp("us", "Europe/Paris"), [NOON.replace(month=month, tzinfo=PARIS) for month in (1, 7, 8)]),
    "nanoseconds": (pa.timestamp("ns"), [NOON, None, NANOS]),
    "dates": (pa.date32(), [date(2024, 1, 1), None, date.max]),
    "prices": (pa.decimal128(5, 2), [Decimal("0.10"), None, Decimal("-123.45")]),
    "hashes": (pa.binary(), [b"\0\xff", b"", b"abc"]),
}
EVERYTHING = IN_JSON | ONLY_IN_PYTHON | {name: values for name, (_, values) in TYPED.items()}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "BATCH_ITEMS", 2)
        return built(tmp_path_factory.mktemp("everything"), EVERYTHING)


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_data_sets_values_come_back_from_a_cache_a_view_and_a_mix(everything, name):
    values = EVERYTHING[name]
    assert_gives(everything, name, values)
    assert_gives(everything.select([2, 0]), name, [values[2], values[0]])
    assert_gives(mix([everything, everything.select([1])]), name, [*values, values[1]])


def test_a_column_keeps_an_arrow_type_where_one_holds_it(everything):
    assert {name: everything.table[name].type for name in TYPED} == {name: kind for name, (kind, _) in TYPED.items()}


def test_the_snapshot_does_not_depend_on_where_batches_end(everything, cache):
    assert built(cache, EVERYTHING).snapshot == everything.snapshot


def test_a_table_with_json_can_be_searched_pickled_and_given_to_pandas(everything):
    table = everything.table.select(["id", "text_and_numbers", "zones"])
    texts = table["text_and_numbers"].cast(pa.large_string())
    assert everything.select(pc.equal(texts, "1984")).table["id"].to_pylist() == ["2"]
    assert pickle.loads(pickle.dumps(table)).to_pylist() == table.to_pylist()
    assert table.to_pandas()["text_and_numbers"].tolist() == ["cat", "1984", 1984]
    assert table["zones"][2].as_py().tzinfo == PARIS


def test_the_commands_take_any_metadata(everything, tmp_path):
    cache = everything._snapshot.storage.root
    assert json.loads(cli("info", cache, "--json").stdout)["metadata"] == list(EVERYTHING)
    assert cli("report", cache, "-o", tmp_path / "report.html").exit_code == 0
    assert cli("verify", cache).exit_code == 0


@pytest.mark.parametrize("layout", ["jsonl", "json", "tar"])
def test_json_comes_back_from_every_layout(src, cache, layout):
    records = [{name: values[row] for name, values in IN_JSON.items()} for row in range(3)]
    if layout == "tar":
        members = {f"{row}.png": png(row) for row in range(3)} | {f"{row}.json": records[row] for row in range(3)}
        write_tar(src / "a.tar", dict(sorted(members.items())))
    else:
        files = fill(src, 3, captions=False)
        lines = [
            json.dumps({"file_name": file.name, "text": "a"} | own) for file, own in zip(files, records, strict=True)
        ]
        (src / f"metadata.{layout}").write_text("\n".join(lines) if layout == "jsonl" else f"[{','.join(lines)}]")
    assert prebake.build(src, cache, encoders=encoders.Pixels()).rejected == []
    for name, values in IN_JSON.items():
        assert_gives(prebake.open(cache), name, values)


def arrow_columns():
    """Arrays of three rows, and what they hold."""
    columns = {name: (pa.array(values, kind), values) for name, (kind, values) in TYPED.items() if name != "hashes"}
    zoned = [[NANOS.tz_localize(PARIS)], [], None]
    columns["zoned_nanoseconds"] = pa.array(zoned, pa.list_(pa.timestamp("ns", "Europe/Paris"))), zoned
    columns["unsigned"] = pa.array([2**64 - 1, 0, 1], pa.uint64()), [2**64 - 1, 0, 1]
    return columns


def test_parquet_and_hugging_face_keep_their_types(tmp_path):
    import datasets

    arrays = {"image": [png(row) for row in range(3)]} | {name: array for name, (array, _) in arrow_columns().items()}
    path = write_parquet(tmp_path / "a.parquet", arrays)
    for name, source in {"parquet": path, "data set": sources.Dataset(datasets.Dataset(pa.table(arrays)))}.items():
        prebake.build(source, tmp_path / name, encoders=encoders.Pixels())
        for column, (_, values) in arrow_columns().items():
            assert_gives(prebake.open(tmp_path / name), column, values)


def test_arrow_maps_are_dicts_unless_a_key_repeats():
    scores = pa.array([[("a", 1), ("b", None)], [], None, [("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int64()))
    table = pa.table({"scores": scores, "inside": pa.StructArray.from_arrays([scores], ["m"])})
    expected = [{"a": 1, "b": None}, {}, None, [["a", 1], ["a", 2]]]
    assert stored_values.python_records(table) == [{"scores": own, "inside": {"m": own}} for own in expected]


def test_without_pandas_nanoseconds_come_as_numpys(everything, monkeypatch):
    monkeypatch.setattr(stored_values, "_pandas", lambda: None)
    assert spelled(loaded(everything, "nanoseconds")) == spelled([NOON, None, NANOS.to_datetime64()])
    assert spelled(loaded(everything, "short_times")[2]) == spelled(np.timedelta64(-1500, "ns"))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["9223372036854775813", "1", ""], [2**63 + 5, 1, None]),
        (["9007199254740993", "0.5"], [Decimal(2**53 + 1), Decimal("0.5")]),
        (["1700000001.123456789", "0"], [Decimal("1700000001.123456789"), Decimal(0)]),
        (["12e+345", "1e-999"], [Decimal("12e+345"), Decimal("1e-999")]),
        (["1700000001.1234567", "1700000001123456.5", "0"], [1700000001.1234567, 1700000001123456.5, 0.0]),
        ([f"{1700000001.1:.18e}", "0.33333333333333333333"], [1700000001.1, 1 / 3]),
        (["007", "8"], ["007", "8"]),
    ],
)
def test_a_csvs_numbers_lose_no_digits(cells, values):
    assert spelled(typed(list(map(Cell, cells)))) == spelled(values)


def test_floats_are_float32_in_every_batch_unless_some_row_would_suffer(tmp_path):
    columns = {
        "score": ([5, 5.3, 1 / 3], torch.float32),
        "special": ([float("nan"), float("inf"), 2.0**40], torch.float32),
        "taken": ([0.5, 1.0, 1700000001.5], torch.float64),
        "julian_day": ([0.5, 1.0, 2460000.123], torch.float64),
        "vast": ([0.5, 1.0, 1e300], torch.float64),
        "tiny": ([0.5, 1.0, 1e-60], torch.float64),
    }
    cache = built(tmp_path / "all", {name: values for name, (values, _) in columns.items()})
    ordinary = built(tmp_path / "ordinary", {name: [0.5] for name in columns})
    for name, (values, dtype) in columns.items():
        assert spelled(loaded(cache, name)) == spelled(torch.tensor(values, dtype=dtype).tolist())
        for readable in (cache, cache.select([0]), mix([ordinary, cache])):
            assert {batch[name].dtype for batch in Loader(readable, 1, columns=[name], prefetch=0)} == {dtype}


def test_a_mix_converts_no_caches_values(tmp_path):
    first = {"id_or_score": [2**53 + 1], "box": [{"x": 1}], "when": [NOON], "list": [[1]], "is_reg": [True]}
    second = {"id_or_score": [0.5], "box": [{"y": 2}], "when": [NOON.date()], "list": [[0.5]], "is_reg": [0]}
    mixed = mix([built(tmp_path / "first", first), built(tmp_path / "second", second)])
    for name in first.keys() - {"is_reg"}:
        assert_gives(mixed, name, first[name] + second[name])
    assert mixed.to_dict()["is_reg"].tolist() == [1, 0]


class Colour(enum.Enum):
    RED = 1


def test_other_objects_become_plain_values_or_text_with_a_warning(cache):
    given = [(1, 2), [np.arange(2), torch.tensor(0.5)], PurePosixPath("a/b"), NANOS.to_datetime64(), pd.NaT, Colour.RED]
    source = sources.Dataset(samples({"m": given}), version="1")
    for _ in range(2):  # the second is from the memo
        ((name, reason),) = prebake.build(source, cache).warnings
        assert name == "m"
        assert "Colour" in reason
        assert_gives(prebake.open(cache), "m", [[1, 2], [[0, 1], 0.5], "a/b", NANOS, None, "Colour.RED"])


def test_what_cannot_be_held_is_refused_by_name_before_encoding(cache):
    loop = {}
    loop["again"] = [loop, loop]
    source = sources.Dataset(samples({"m": [nested(101), nested(5000), loop, [object()], 1]}))
    reasons = dict(prebake.build(source, cache, dry_run=True, max_rejected=1).rejected)
    assert reasons.pop("3").startswith("its m has an object of type object")
    assert reasons == dict.fromkeys("012", "its m is nested more than 100 levels deep, or contains itself")


def size_of_rows(cache):
    return sum(path.stat().st_size for path in cache.glob("snapshots/parts/*"))


def test_sparse_dicts_take_the_room_of_their_values(cache):
    draw = random.Random(0)
    scores = [{f"tag{tag}": 0.5 for tag in draw.sample(range(500), 5)} for _ in range(500)]
    wide = [dict.fromkeys(map(str, range(500)), 1), *[None] * 499]
    columns = {"scores": scores, "in_lists": [[own] for own in scores], "wide": wide}
    opened = built(cache, columns)
    assert size_of_rows(cache) < 2 * len(json.dumps(columns))
    assert opened.table.select(list(columns)).to_pydict() == columns


def test_names_that_few_rows_have_share_a_column_and_can_still_be_asked_for(tmp_path, cache):
    own = [{f"tag{row}": row / 7, f"é{row}": [row]} for row in range(400)]
    rows = [{"x": torch.tensor(row), "sparse": row, **own[row]} for row in range(400)]
    rows[3] |= {"is_reg": True, "weight": 2}
    own[3]["meta_weight"] = 2
    for _ in range(2):
        report = prebake.build(sources.Dataset(rows), cache)
        assert report.dropped_columns == []
        assert report.warnings == [("metadata", "801 names that few rows have share one column of dicts, meta_sparse")]
    opened = prebake.open(cache)
    assert size_of_rows(cache) < 200 * len(rows)
    assert opened.table.column_names[-3:] == ["sparse", "is_reg", "meta_sparse"]
    assert opened.table["meta_sparse"].to_pylist() == own
    assert loaded(opened.select([5, 50, 6]), "é5") == [[5], None, None]
    other = built(tmp_path / "other", {"tag1": ["here"]})
    mixed = mix([opened.select([1, 2]), other])
    assert_gives(mixed, "tag1", [1 / 7, None, "here"])
    assert loaded(mixed, "tag2") == [None, 2 / 7, None]
    with pytest.raises(prebake.InputError, match="no column tag400"):
        Loader(opened, 1, columns=["tag400"])


def test_an_unknown_encoding_or_tag_asks_for_an_upgrade(tmp_path, monkeypatch, everything):
    monkeypatch.delitem(stored_values._READERS, "$set")
    with pytest.raises(prebake.InputError, match=r"unknown tag: \$set.*Upgrade prebake"):
        loaded(everything, "others")
    monkeypatch.setattr(layout, "JSON", "cbor")
    with pytest.raises(prebake.InputError, match=r"unknown encoding: cbor.*Upgrade prebake"):
        loaded(built(tmp_path / "newer", {"m": [1, "a"]}), "m")


_LEAVES = [
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters(exclude_categories=()), max_size=1),
    st.binary(max_size=2),
    st.dates(),
    st.times(),
    st.timedeltas(),
    st.decimals(),
    st.decimals(1, 10**6, places=2),
    st.datetimes(),
    st.datetimes(datetime(1980, 1, 1), datetime(2030, 1, 1), timezones=st.sampled_from([UTC, PARIS])),
]
_KEYS = st.sampled_from(["a", "b", "$dict", "", 1, None])
_ANYTHING = st.recursive(
    st.one_of(st.none(), *_LEAVES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=4,
)
# Columns of one kind are those that try Arrow's types.
_COLUMNS = st.one_of([st.lists(st.none() | kind, min_size=3, max_size=3) for kind in [_ANYTHING] * 6 + _LEAVES])


@settings(max_examples=15)
@given(st.lists(_COLUMNS, min_size=8, max_size=8))
def test_any_values_come_back(tmp_path_factory, drawn):
    # Inside a list, where a float is not rounded for a tensor.
    columns = {f"m{number}": [[value] for value in values] for number, values in enumerate(drawn)}
    cache = built(tmp_path_factory.mktemp("drawn"), columns)
    for name, values in columns.items():
        assert_gives(cache, name, values, exact=False)


def test_boxes_and_records_keep_the_types_that_arrow_can_work_on(cache):
    columns = {"box": [[0, 10], [0, 10.5]], "exif": [{"iso": 100, "f": 2.8}, {"f": 4, "iso": 200}]}
    table = built(cache, columns).table
    assert table["box"].type == pa.list_(pa.float64())
    assert table["exif"].type == pa.struct({"iso": pa.int64(), "f": pa.float64()})
    assert table.select(list(columns)).to_pydict() == columns


@pytest.mark.parametrize("beside", [False, True])
def test_a_parquet_files_maps_are_dicts(src, cache, beside):
    columns = {"text": ["a", "b"], "scores": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64()))}
    if beside:
        names = [file.name for file in fill(src, 2, captions=False)]
        write_parquet(src / "metadata.parquet", columns | {"file_name": names})
    else:
        write_parquet(src / "a.parquet", columns | {"image": [png(0), png(1)]})
    prebake.build(src, cache, encoders=encoders.Pixels())
    assert_gives(prebake.open(cache), "scores", [{"a": 1}, {}])


def test_a_tables_rare_names_stay_with_their_rows(src):
    records = [{"file_name": f"{row}.png", "text": "a", f"tag{row}": row} for row in range(300)]
    (src / "metadata.json").write_text(json.dumps(records))
    entries = read_entries(src / "metadata.json", base.Scan(), None)
    assert [entry.metadata for entry in entries] == [{f"tag{row}": row} for row in range(300)]
