"""What holds for every source."""

import pytest
from support.files import assert_same, noise, planes, rows
from support.layouts import CAPTIONS, SOURCES

import prebake
from prebake import encoders


@pytest.mark.parametrize("kind", SOURCES)
def test_found_is_cached_plus_rejected_and_a_rebuild_does_nothing(src, cache, kind):
    source = SOURCES[kind](src)
    report = prebake.build(source, cache, encoders=encoders.Pixels())
    cached = rows(cache)
    assert (len(cached), len(report.rejected)) == ((48, 0) if kind == "cifar" else (6, 1))
    assert report.found == report.rows + len(report.rejected) == len(cached.keys() | dict(report.rejected).keys())
    for number, row in enumerate(cached.values() if kind != "cifar" else ()):
        assert row["caption"] == CAPTIONS[number]
        assert_same(row["pixels"], planes(noise(number, (16, 16))))
    again = prebake.build(source, cache, encoders=encoders.Pixels())
    assert (again.snapshot, again.rejected, again.warnings) == (report.snapshot, report.rejected, report.warnings)
    assert not any(again.encoded.values())
