import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import prebake
from prebake import geometry
from prebake.geometry import TensorCache


def get(cache, key, size=1, **options):
    return cache.get_or_build(key, lambda: torch.full((size,), float(key)), **options)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.tables = torch.nn.Linear(2, 1), TensorCache(4)

    def forward(self, tokens):
        coords = geometry.level_coords(4, 4, device=tokens.device, dtype=tokens.dtype, cache=self.tables)
        return self.layer(coords * geometry.upsample_tokens(tokens, (2, 2), (4, 4), cache=self.tables))


def test_the_least_recently_used_goes_first():
    cache = TensorCache(2)
    assert [get(cache, key).item() for key in (1, 2, 1, 3, 1, 2)] == [1, 2, 1, 3, 1, 2]
    assert (cache.hits, cache.misses, len(cache), cache.nbytes) == (2, 4, 2, 8)


def test_the_bound_on_bytes_and_a_table_too_large_for_it():
    cache = TensorCache(9, 40)
    for key, size in ((1, 4), (2, 4), (3, 4), (4, 11), (2, 4)):
        assert len(get(cache, key, size)) == size
    assert (len(cache), cache.nbytes, cache.hits) == (2, 32, 1)
    cache.clear()
    assert (len(cache), cache.nbytes) == (0, 0)


def test_zero_stores_nothing():
    cache = TensorCache(0)
    for _ in range(2):
        geometry.fovea_grid(2, cache=cache)
    assert (len(cache), cache.hits, cache.misses) == (0, 0, 2)


def test_device_and_dtype_are_part_of_the_key():
    cache = TensorCache(9)
    assert get(cache, 1, device="meta").is_meta
    assert get(cache, 1, dtype=torch.float16).dtype == torch.float16
    with torch.device("meta"):
        assert get(cache, 1).is_meta
    assert (get(cache, 1).device.type, get(cache, 1).dtype) == ("cpu", torch.float32)
    get(cache, 1, device="cpu")
    get(cache, 1, device=torch.device("cpu"))
    assert (cache.misses, cache.hits) == (5, 2)


def test_threads_build_once_and_other_keys_do_not_wait():
    cache, builds, other = TensorCache(4), [], threading.Event()

    def slow():
        builds.append(other.wait(10))
        time.sleep(0.05)
        return torch.ones(1)

    with ThreadPoolExecutor(6) as pool:
        results = [pool.submit(cache.get_or_build, "slow", slow) for _ in range(6)]
        get(cache, 2)
        other.set()
    assert [each.result().item() for each in results] == [1] * 6
    assert (builds, cache.hits, cache.misses) == ([True], 5, 2)


def test_a_failed_build_leaves_the_cache_working():
    cache = TensorCache(4)
    with pytest.raises(prebake.InputError, match="one tensor"):
        cache.get_or_build(1, list)
    assert get(cache, 1).item() == get(cache, 1).item() == cache.hits == 1


@pytest.mark.parametrize("copied", [True, False])
def test_a_change_in_place_poisons_nothing(copied):
    cache = TensorCache(4)
    for change in (torch.Tensor.zero_, torch.Tensor.requires_grad_, lambda table: table.resize_(9)):
        change(get(cache, 3, copy=copied))
        assert (get(cache, 3).tolist(), get(cache, 3).requires_grad, cache.nbytes) == ([3], False, 4)
    get(cache, 3).numpy()[:] = 0
    assert get(cache, 3).item() == 3


def test_a_table_from_inference_or_autocast_serves_training():
    cache, weight = TensorCache(4), torch.ones(2, 2, requires_grad=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        cache.get_or_build("product", lambda: torch.eye(2) @ torch.full((2, 2), 1.001))
    (weight * cache.get_or_build("product", list, copy=False)).sum().backward()
    assert torch.equal(weight.grad, torch.full((2, 2), 1.001))


def test_inside_a_module():
    model, tokens = Model(), torch.rand(4, 2)
    expected = model(tokens)
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]
    assert "TensorCache(2 of 4 entries, 160 bytes" in repr(model)
    twin, unpickled = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert (len(twin.tables), len(unpickled.tables)) == (2, 0)
    assert torch.equal(twin(tokens), expected)
    assert torch.equal(unpickled(tokens), expected)
    assert (twin.tables.misses, model.tables.hits) == (0, 1)
    assert torch.allclose(model.to(torch.float64)(tokens.double()), expected.double(), atol=1e-6)
    assert len(model.to("meta").tables) == 0
    assert model(tokens.double().to("meta")).is_meta


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_as_one_graph():
    model, tokens = Model(), torch.rand(4, 2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.allclose(compiled(tokens), model(tokens))
    images, mu, sigma = torch.rand(2, 3, 16, 16), torch.rand(2, 2), torch.full((2, 1), 0.2)

    def look(images, mu):
        glimpse = geometry.FoveatedSampler(images, 4, subsamples=2)(mu, sigma)
        return glimpse.mean((1, 2, 3))[:, None] + geometry.token_weights([(2, 2), (1, 1)], mu, sigma)[0]

    assert torch.allclose(torch.compile(look, fullgraph=True, backend="aot_eager")(images, mu), look(images, mu))


@pytest.mark.cuda
def test_on_cuda():
    model, tokens = Model(), torch.rand(4, 2)
    expected = model(tokens)
    assert torch.allclose(model.cuda()(tokens.cuda()).cpu(), expected, atol=1e-3)
    assert len(model.cpu().tables) == 0
