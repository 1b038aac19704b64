"""The benchmarks that call private code, on tiny inputs, so that a change to that code cannot break them unseen."""

import sys

import pytest
from support import models
from support.files import fill

import prebake
from prebake import encoders

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def test_the_spot_checks_benchmark_tells_a_changed_model_from_the_same(benchmarks, src):
    benchmark, model = benchmarks("spot_check"), models.t5()
    fill(src, 3)
    for number, path in enumerate(sorted(src.glob("*.txt"))):
        path.write_text(" ".join(models.WORDS[number : number + 3]))
    encoder = encoders.Text(model, models.word_tokenizer(), precision="fp32")
    cases = benchmark.all_cases(src, encoder)
    assert [check.agrees for check in benchmark.checks(encoder, cases)] == [True]
    with benchmark.lora(0.5)(model):
        assert [check.agrees for check in benchmark.checks(encoder, cases)] == [False]


def test_the_scale_benchmark_writes_a_cache_that_loads(benchmarks, tmp_path):
    benchmark = benchmarks("scale")
    benchmark.widen(cache := benchmark.template(tmp_path), 120)
    loader = prebake.Loader(prebake.open(cache, None), 1, shuffle=False)
    assert {batch["id"][0] for batch in loader} == {f"photos/part-0/{number}.jpg" for number in range(120)}


def test_the_quantising_benchmark_gives_each_token_once(benchmarks, tmp_path):
    models.save(tmp_path, models.t5(), models.word_tokenizer())
    captions = [" ".join(models.WORDS[:count]) for count in (2, 5)]
    assert benchmarks("quantising").tokens(str(tmp_path), captions, "fp32", "int8").shape == (2 + 1 + 5 + 1, 64)
