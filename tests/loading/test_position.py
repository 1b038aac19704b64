"""The position, however the loader is used."""

import json
import os
from itertools import chain, islice

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from support.files import python

from prebake import InputError, Loader, mix

STEPS = 5


def rows(batch):
    return batch["row"].tolist()


def order(batches, count=None):
    return [rows(batch) for batch in islice(batches, count)]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.fixture(scope="module")
def make(numbered):
    def make(state=None, **options):
        loader = Loader(numbered(20), 4, columns=["row"], **options)
        if state:
            loader.load_state_dict(state)
        return loader

    return make


@pytest.fixture(scope="module")
def epochs(make):
    """What a loader gives when it is used in the plainest way."""
    loader = make(prefetch=0)
    return [order(loader) for _ in range(120)]


def test_the_position_follows_a_plain_reference(make, epochs):
    """The reference is a list of the (epoch, batch) pairs that are still to come. Saving a state copies it."""

    def from_epoch(first):
        return [(epoch, batch) for epoch in range(first, len(epochs)) for batch in range(STEPS)]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.loader, self.coming, self.states = make(), from_epoch(0), []
            self.loop, self.endless, self.looks = None, False, []
            self.left = 0  # how many of `coming` the open loop has yet to give in its epoch
            self.allowance = 0  # batches that other loops may take without outrunning it
            self.loaded = False
            self.asked = False  # set_epoch has named the next loop's epoch, so that loop would be no look
            self.save()

        def take(self):
            epoch, batch = self.coming.pop(0)
            assert rows(next(self.loop)) == epochs[epoch][batch]
            self.left, self.allowance, self.loaded = STEPS - batch - 1, batch + 1, False
            self.asked = self.asked and batch > 0

        @precondition(lambda self: self.loop is None)
        @rule(endless=st.booleans())
        def begin(self, endless):
            self.loop, self.endless = self.loader.forever() if endless else iter(self.loader), endless
            self.take()

        @precondition(lambda self: self.loop is not None)
        @rule(count=st.integers(1, STEPS))
        def go_on(self, count):
            for _ in range(count):
                if not self.left and not self.endless:
                    assert next(self.loop, None) is None
                    self.loop = None
                    return
                self.take()

        @precondition(lambda self: self.loop is not None)
        @rule()
        def leave(self):
            if not self.endless and not self.loaded:
                del self.coming[: self.left]
            self.loop = None

        @precondition(lambda self: self.loop is not None and self.allowance and not self.asked)
        @rule(count=st.integers(1, STEPS), keep=st.booleans())
        def look(self, count, keep):
            look, count = iter(self.loader), min(count, self.allowance)
            assert order(look, count) in [epoch[:count] for epoch in epochs]
            self.allowance -= count
            if keep:
                self.looks.append(look)

        @rule()
        def make_an_iterator_and_never_use_it(self):
            self.looks.append(iter(self.loader))

        @precondition(lambda self: not self.loaded)
        @rule(epoch=st.integers(0, 9))
        def set_epoch(self, epoch):
            self.loader.set_epoch(epoch)
            self.coming = self.coming[: self.left if self.loop else 0] + from_epoch(epoch)
            self.asked = True

        @rule()
        def save(self):
            state = saved(self.loader)
            # Saved at a loop's last batch, it ends a loop that it is loaded into.
            at_end = state["batch"] == STEPS and "ended" not in state
            self.states.append((state, list(self.coming), self.asked, at_end))
            resumed = order(make(state, prefetch=0).forever(), STEPS + 1)
            assert resumed == [epochs[epoch][batch] for epoch, batch in self.coming[: STEPS + 1]]

        @rule(data=st.data(), anew=st.booleans())
        def load(self, data, anew):
            state, coming, self.asked, at_end = data.draw(st.sampled_from(self.states))
            if anew:
                self.loader, self.loop = make(), None
            self.loader.load_state_dict(state)
            self.coming, self.loaded, self.allowance = list(coming), True, 0
            self.left = 0 if at_end else STEPS - coming[0][1]

        @precondition(lambda self: self.loop is not None)
        @rule(data=st.data(), count=st.integers(1, STEPS))
        def roll_back(self, data, count):
            self.load(data, anew=False)
            self.go_on(count)

        def teardown(self):
            self.loop, self.looks = None, []

    run_state_machine_as_test(
        Machine, settings=settings(max_examples=120, stateful_step_count=30, phases=[Phase.generate])
    )


@pytest.mark.parametrize("step", range(STEPS))
def test_a_peek_inside_a_loop_moves_nothing(make, epochs, step):
    loader, seen = make(), []
    for at, batch in enumerate(loader):
        seen.append(rows(batch))
        if at == step:
            next(iter(loader))
            state = saved(loader)
    assert seen + order(loader) == epochs[0] + epochs[1]
    assert (state["epoch"], state["batch"]) == (0, step + 1)


def test_a_whole_pass_inside_a_loop_has_the_position_only_until_that_loop_goes_on(make, epochs):
    loader, states = make(), []
    for _ in loader:
        states.append((saved(loader)["epoch"], saved(loader)["batch"]))
        assert sorted(chain(*order(loader))) == list(range(20))
    assert states == [(0, step + 1) for step in range(STEPS)]
    assert order(loader) == epochs[1]


def test_two_loops_side_by_side_give_two_epochs_and_the_first_has_the_position(make, epochs):
    loader = make()
    for step, (first, second) in enumerate(zip(loader, loader, strict=False)):
        assert (rows(first), rows(second)) == (epochs[0][step], epochs[1][step])
        assert (saved(loader)["epoch"], saved(loader)["batch"]) == (0, step + 1)


@pytest.mark.parametrize("length", [1, 3, None])
def test_a_forgotten_iterator_neither_repeats_epochs_nor_keeps_the_position(make, epochs, length):
    loader = make()
    forgotten = iter(loader)
    next(forgotten)
    assert [order(loader, length) for _ in range(3)] == [epoch[:length] for epoch in epochs[1:4]]
    assert order(make(saved(loader))) == epochs[4]
    del forgotten
    assert order(loader) == epochs[4]


def test_an_iterator_kept_for_samples_does_not_make_training_repeat_an_epoch(make, epochs):
    loader = make()
    samples = loader.forever()
    for epoch in range(1, 4):
        next(samples)
        assert order(loader) == epochs[epoch]


def test_short_epochs_resume_as_they_would_have_gone_on(make, epochs):
    loader = make()
    order(loader, 3)
    state = saved(loader)
    assert order(make(state)) == order(loader) == epochs[1]


def test_set_epoch_takes_a_run_back_into_the_loop_that_it_left(make, epochs):
    loader = make()
    order(loader, 3)
    resumed = make(saved(loader))
    resumed.set_epoch(0)
    assert order(resumed) + order(resumed) == epochs[0][3:] + epochs[1]
    loader.set_epoch(0)  # with no state loaded it starts again, as a validation loop wants
    assert order(loader) == epochs[0]


def test_forever_goes_on_where_it_was_left(make, epochs):
    loader = make()
    assert [rows for _ in range(4) for rows in order(loader.forever(), 3)] == list(chain(*epochs))[:12]
    loader.set_epoch(2)
    assert order(loader) == epochs[2]


def test_a_peek_does_not_use_up_a_state_that_was_loaded_under_a_loop(make, epochs):
    loader = make()
    batches = loader.forever()
    order(batches, 2)
    state = saved(loader)
    order(batches, 6)
    loader.load_state_dict(state)
    next(iter(loader))
    assert order(batches, 8) == epochs[0][2:] + epochs[1]


def test_a_new_loop_takes_a_loaded_state_while_an_old_one_is_open(make, epochs):
    loader = make()
    old = iter(loader)
    order(old, 4)
    loader.load_state_dict(saved(loader) | {"epoch": 3, "batch": 1})
    assert order(loader) + order(loader) == epochs[3][1:] + epochs[4]


@pytest.mark.parametrize(("epoch", "batch"), [(0, 0), (1, 2), (1, STEPS)])
def test_a_state_with_only_the_first_releases_keys_goes_on_from_its_batch(make, epochs, epoch, batch):
    state = {"epoch": epoch, "batch": batch, "snapshot": make().cache.snapshot, "split": "train", "selection": None}
    state |= {"repeats": None, "global_batch_size": 4, "seed": 0, "shuffle": True, "drop_last": False}
    state |= {"caption_dropout": 0.0, "unconditional": "auto"}
    assert saved(make(state)) == state
    assert order(make(state).forever(), 7) == list(chain(*epochs))[epoch * STEPS + batch :][:7]


def test_forever_goes_through_a_subclasss_own_loop(numbered, epochs):
    class Rows(Loader):
        def __iter__(self):
            return map(rows, super().__iter__())

    assert list(islice(Rows(numbered(20), 4).forever(), 2 * STEPS)) == epochs[0] + epochs[1]


def test_forever_passes_over_a_mixs_empty_epochs(numbered):
    def make():
        return Loader(mix([numbered(10, 10, 10)] * 2, length=9), 4, drop_last=True, prefetch=0)

    loader = make()
    by_epoch = [order(loader) for _ in range(30)]
    empty = by_epoch.index([])
    expected = list(chain(*by_epoch))
    assert order(make().forever(), len(expected)) == expected
    loader.set_epoch(empty)
    assert order(loader.forever(), 3) == list(chain(*by_epoch[empty:]))[:3]


@pytest.mark.parametrize("length", [3, 4])
def test_a_mix_that_never_fills_a_batch_is_an_error(numbered, length):
    cache = numbered(10, 10, 10)
    apart = mix([cache.select([0]), cache.select([10])], length=length)
    with pytest.raises(InputError, match="no batches"):
        Loader(apart, 4, drop_last=True).forever()


FORK = """
import os, signal, sys, threading, time, warnings
from itertools import islice
import prebake
warnings.simplefilter("ignore")
lock = threading.Lock()
def slow(batch, random):
    with lock:  # held nearly all the time, so a fork that did not wait would leave it held
        time.sleep(0.02)
    return batch
for options in ({}, {"transforms": [slow]}):
    loader = prebake.Loader(prebake.open(sys.argv[1]), 4, **options)
    batches = loader.forever()
    next(batches)
    child = os.fork()
    if child:
        assert os.waitpid(child, 0)[1] == 0
    else:
        signal.alarm(30)
    print([[batch["row"].tolist() for batch in islice(batches, 7)], loader.state_dict()["batch"]], flush=True)
    if not child:
        os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_both_go_on_after_a_fork(make, epochs):
    lines = python(FORK, make().cache._snapshot.storage.label).splitlines()
    assert list(map(json.loads, lines)) == [[epochs[0][1:] + epochs[1][:3], 3]] * 4


EXIT = """
import atexit, os, sys
os.dup2(1, 2)
atexit.register(lambda: print([next(batches)["row"].tolist() for _ in range(7)]))  # runs after prebake's own
import threading, torch, prebake
def same(batch, random):
    return batch
cache = prebake.open(sys.argv[1])
batches = prebake.Loader(cache, 4, transforms=[same]).forever()
plain = iter(prebake.Loader(cache, 4, transforms=[same]))
next(batches), next(plain)
"""


def test_a_program_ends_quietly_in_mid_loop_and_its_last_handlers_still_get_batches(make, epochs):
    assert json.loads(python(EXIT, make().cache._snapshot.storage.label)) == epochs[0][1:] + epochs[1][:3]


def test_loading_the_state_of_a_loop_that_was_left_says_what_is_skipped(make, caplog):
    loader = make()
    for _ in islice(loader, 2):
        inside = loader.state_dict()
    make().load_state_dict(inside)
    assert not caplog.text
    make().load_state_dict(loader.state_dict())
    assert "left after 2 of its" in caplog.text
    assert "set_epoch(0)" in caplog.text


@pytest.mark.parametrize(
    ("beside", "warned"),
    [
        (lambda loader: next(iter(loader)), False),
        (lambda loader: [held := iter(loader), next(held)], True),
        (lambda loader: list(islice(loader, 2)), True),
    ],
    ids=["a peek", "a kept iterator", "a loop that outruns the first"],
)
def test_a_state_that_could_mean_another_open_loop_says_so(make, caplog, beside, warned):
    loader = make()
    first = iter(loader)
    next(first)
    _kept = beside(loader)
    loader.state_dict()
    assert ("another loop on the loader is open" in caplog.text) == warned
