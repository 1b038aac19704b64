"""Builds under Slurm. The variables are those that Slurm 22.05 was seen to set."""

import os
import shutil

import pytest
import torch
from support.files import cli, fill

import prebake
from prebake import IncompleteCacheError, InputError, encoders
from prebake.builder import seats, team
from prebake.builder.seats import Seat, find_seat
from prebake.errors import EncoderError

BATCH = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 8}
ROWS = 64


def step(rank, size):
    return {"SLURM_PROCID": rank, "SLURM_NTASKS": size, "SLURM_STEP_NUM_TASKS": size}


def array(task, count, first=0, last=None, stride=1):
    last = first + (count - 1) * stride if last is None else last
    numbers = {"ID": task, "COUNT": count, "MIN": first, "MAX": last, "STEP": stride}
    return {f"SLURM_ARRAY_TASK_{name}": number for name, number in numbers.items()}


def group(rank, size):
    return {"RANK": rank, "WORLD_SIZE": size}


def torchrun(rank, size, machines=1):
    return group(rank, size) | {"GROUP_WORLD_SIZE": machines}


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Sets these variables in place of the last ones."""
    (tmp_path / "submitted").mkdir()
    monkeypatch.setattr(team, "GRACE_SECONDS", 0)
    job, last = {"SLURM_ARRAY_JOB_ID": 41, "SLURM_SUBMIT_DIR": tmp_path / "submitted"}, {}

    def launch(variables):
        while last:
            monkeypatch.delenv(last.popitem()[0])
        last.update(job | variables)
        for name, value in last.items():
            monkeypatch.setenv(name, str(value))

    return launch


@pytest.fixture
def run(launch):
    def run(variables, cache, encode=lambda x: x + 1, **options):
        launch(variables)
        source = prebake.sources.Tensors({"x": torch.arange(4.0 * ROWS).view(ROWS, 4)})
        encoder = encoders.Function("y", encode, inputs=("x",))
        return prebake.build(source, cache, encoders=encoder, device="cpu", **{"wait": False} | options)

    return run


def outcomes(reports):
    return [(report.encoded["y"], report.committed) for report in reports]


@pytest.mark.parametrize(
    ("variables", "seat"),
    [
        (BATCH, (0, 1, 1)),
        (step(3, 8), (3, 8, 1)),
        (step(0, 1) | {"SLURM_NTASKS": 8}, (0, 1, 1)),
        (BATCH | array(5, 4, first=1, stride=2), (2, 4, 4)),
        (array(7, 2, first=3, last=7), (0, 1, 1)),
        (array(2, 3) | step(1, 4), (9, 12, 3)),
        (array(2, 3) | BATCH | torchrun(1, 4), (9, 12, 3)),
        (step(1, 2) | torchrun(5, 8, machines=2), (5, 8, 1)),
        (step(1, 2) | torchrun(1, 4), (5, 8, 1)),
        (step(1, 2) | group(1, 2), (1, 2, 1)),
        (array(1, 3) | step(1, 2) | group(1, 2), (3, 6, 3)),
        (array(1, 3) | step(1, 2) | torchrun(5, 8, machines=2), (13, 24, 3)),
        (array(1, 3) | torchrun(5, 12, machines=3), (5, 12, 1)),
        (array(1, 3) | group(1, 3), (1, 3, 1)),
    ],
)
def test_each_launcher_lies_within_the_next(launch, variables, seat):
    launch(variables)
    found = find_seat(None, None)
    assert (found.rank, found.world_size, found.tasks) == seat
    assert find_seat(None, 1) == Seat(0, 1)


@pytest.mark.parametrize(("has_terminal", "size"), [(True, 1), (False, 8)])
def test_an_interactive_shell_is_alone_but_a_step_started_from_it_is_not(launch, monkeypatch, has_terminal, size):
    monkeypatch.setattr(seats, "_has_terminal", lambda: has_terminal)
    launch(step(0, 8) | {"SLURM_PTY_PORT": 35271})
    assert find_seat(None, None).world_size == size


def test_half_of_a_seat_is_completed(launch):
    launch(array(2, 3) | torchrun(1, 4))
    assert [find_seat(None, size) for size in (4, 3, 12)] == [Seat(1, 4), Seat(2, 3), Seat(9, 12)]
    assert find_seat(3, None) == Seat(3, 4)
    with pytest.raises(InputError, match="needs a rank"):
        find_seat(None, 9)


def test_tasks_that_run_one_at_a_time_share_each_cache_of_their_script(run, tmp_path):
    reports = [run(array(task, 4), tmp_path / name) for task in range(4) for name in ("a", "b")]
    assert outcomes(reports) == [(16, False)] * 6 + [(16, True)] * 2
    assert torch.equal(prebake.open(tmp_path / "a")[ROWS - 1]["y"], torch.arange(253.0, 257.0))
    assert os.listdir(tmp_path / "submitted") == os.listdir(tmp_path / "a" / "tmp") == []


def test_a_cache_with_nothing_to_do_is_not_taken_for_one_of_each_task(run, tmp_path):
    run({}, tmp_path / "done")
    reports = [run(array(task, 2), tmp_path / name) for task in range(2) for name in ("done", "new")]
    assert outcomes(reports) == [(0, True), (32, False), (0, True), (32, True)]


def test_a_task_that_nobody_has_come_before_builds_its_whole_cache(run, tmp_path):
    assert outcomes(run(array(task, 8), tmp_path / f"part-{task}") for task in (3, 0, 7)) == [(ROWS, True)] * 3


def test_a_cache_that_the_first_task_left_in_vain_is_the_next_tasks_error(run, launch, src, tmp_path):
    fill(src, 6)
    results = []
    for task in range(3):
        launch(array(task, 3))
        results.append(cli("build", src, tmp_path / f"part-{task}", "--pixels", "--no-wait"))
    assert [result.exit_code for result in results] == [0, 1, 0]
    assert "nothing is committed" in results[0].stdout
    assert f"{tmp_path / 'part-0'}: another task of this array" in results[1].stderr
    assert [len(prebake.open(tmp_path / f"part-{task}")) for task in (1, 2)] == [6, 6]
    launch(array(0, 3))
    assert "4 entries encoded" in cli("build", src, tmp_path / "part-0", "--pixels", "--world-size", 1).stdout


def test_one_path_that_leads_to_a_disk_of_each_machine_is_an_error_too(run, cache):
    run(array(0, 2), cache)
    shutil.rmtree(cache)
    with pytest.raises(IncompleteCacheError, match="nothing will commit it"):
        run(array(1, 2), cache)


def test_tasks_that_share_a_cache_in_pairs_are_an_error_too(run, tmp_path):
    assert outcomes(run(array(task, 4), tmp_path / "a") for task in range(2)) == [(16, False)] * 2
    with pytest.raises(IncompleteCacheError, match="nothing will commit it"):
        run(array(2, 4), tmp_path / "b")


def test_a_first_task_that_cannot_leave_a_note_finishes(run, cache, tmp_path):
    assert run(array(0, 4) | {"SLURM_SUBMIT_DIR": tmp_path / "not-mounted"}, cache).committed


def test_a_task_that_took_itself_to_be_alone_leaves_once_another_comes(run, cache):
    calls, others = [], []

    def encode(x):
        calls.append(len(x))
        if len(calls) == 2:
            others.append(run(array(2, 8), cache))
        return x + 1

    first = run(array(1, 8), cache, encode, batch_size=ROWS)
    rest = [run(array(task, 8), cache) for task in (0, 3, 4, 5, 6, 7)]
    assert outcomes([first, *others, *rest]) == [(16, False), (8, False), (0, False), *[(8, False)] * 4, (8, True)]


def test_a_later_task_does_the_share_of_one_that_failed(run, cache):
    with pytest.raises(EncoderError):
        run(array(0, 4), cache, lambda _: 1 / 0)
    assert outcomes(run(array(task, 4), cache) for task in (1, 2, 3)) == [(32, False), (16, False), (16, True)]


def test_a_task_that_waits_may_be_among_those_that_do_not(run, cache):
    reports = [run(array(task, 4), cache, wait=task == 1) for task in range(4)]
    assert outcomes(reports) == [(16, False), (48, True), (0, True), (0, True)]


def test_builders_that_start_together_leave_nothing_to_one_that_has_not_come(run, tmp_path):
    assert outcomes([run(step(0, 4), tmp_path / "own")]) == [(ROWS, True)]
    reports = [run(array(task, 2) | step(0, 2), tmp_path / "shared") for task in range(2)]
    assert outcomes(reports) == [(32, False), (32, True)]


def test_a_torchrun_in_each_task_commits_a_cache_of_its_own(run, tmp_path):
    reports = [run(array(task, 2) | torchrun(0, 1), tmp_path / f"part-{task}") for task in range(2)]
    assert outcomes(reports) == [(ROWS, True)] * 2


def test_nothing_is_left_to_a_later_task_that_has_already_failed(run, cache):
    with pytest.raises(EncoderError):
        run(array(1, 2), cache, lambda _: 1 / 0)
    assert outcomes([run(array(0, 2), cache)]) == [(ROWS, True)]
