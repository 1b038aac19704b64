"""The memo's parts, and the joins on keys that it and the plan rest on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prebake.store import memo
from prebake.store.keys import KeyTable, digests_of, keys_of
from prebake.store.memo import Memo
from prebake.store.storage.locate import storage_at

KEYS = digests_of(b"%d" % number for number in range(60))
# Few halves, so that keys repeat, and differ in their second half alone.
ALIKE = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)).map(lambda pair: np.array(pair, "<u8").tobytes()))


@given(ALIKE, ALIKE)
def test_a_key_table_finds_what_a_list_does(keys, wanted):
    expected = [keys.index(key) if key in keys else -1 for key in wanted]
    assert KeyTable(keys_of(keys)).find(keys_of(wanted)).tolist() == expected


@pytest.fixture
def storage(cache, monkeypatch):
    monkeypatch.setattr(memo, "_PART_ENTRIES", 10)
    monkeypatch.setattr(memo, "_SMALL_PART", 250)
    monkeypatch.setattr(memo, "_OPEN_BYTES", 0)
    storage = storage_at(cache)
    first = Memo.load(storage, writes=True)
    for key in KEYS[:50].tolist():
        first.put(key, key[:4])
    first.save()
    return storage


def values(storage):
    return Memo.load(storage).get_many(KEYS).to_pylist()


def test_an_unchanged_part_is_left_alone_and_a_forgotten_one_goes(storage):
    before = storage.names("memo")
    again = Memo.load(storage, writes=True)
    assert again.get_many(KEYS[12:]).to_pylist() == [key[:4] for key in KEYS[12:50].tolist()] + [None] * 10
    again.put(KEYS[59].tobytes(), b"new")
    again.save()
    assert (len(before), len(set(before) & set(storage.names("memo")))) == (5, 4)
    assert values(storage)[:10] == [None] * 10
    assert values(storage)[59] == b"new"


@pytest.mark.parametrize("finish", [Memo.flush, Memo.save])
@pytest.mark.parametrize("trusted", [True, False])
def test_the_latest_value_wins(storage, finish, trusted):
    for turn in range(3):
        later = Memo.load(storage, writes=True, trusted=trusted)
        later.put(KEYS[0].tobytes(), b"%d" % turn)
        later.put_many((key, b"filler") for key in KEYS[50:].tolist())
        finish(later)
        assert values(storage)[0] == b"%d" % turn


def test_builders_learn_from_one_another(storage):
    one, other = Memo.load(storage, writes=True), Memo.load(storage, writes=True)
    one.put(key := KEYS[55].tobytes(), b"new")
    one.flush()
    assert (other.get(key), other.refresh(), other.get(key), other.refresh()) == (None, True, b"new", False)


def test_a_damaged_or_lost_part_costs_only_its_own_values(storage, cache):
    opened = Memo.load(storage)
    damaged, lost, *_ = sorted((cache / "memo").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-1])
    lost.unlink()
    assert opened.get_many(KEYS[:50]).null_count == values(storage)[:50].count(None) == 20
