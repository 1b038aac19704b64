"""Ray actors as workers. Ray places them, restarts them and retries their calls."""

import logging
import os
import signal
import site
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import fsspec
import torch

from prebake._cores import Cores
from prebake._devices import resolve_device
from prebake.builder.executors.worker import Reply, Worker
from prebake.builder.executors.workers import Request, Workers
from prebake.builder.memory import advice_for_workers
from prebake.builder.plan import Plan
from prebake.encoders.base import PreparedEncoder
from prebake.encoders.models.precision import has_native_bf16
from prebake.errors import EncoderError, InputError, PrebakeError, counted, gist, import_extra

_RETRIES = 3
_WORTH_THE_CLUSTER = 30.0  # seconds of reading
_MOST_CALLS = 256  # at once
_CORES = 8  # for an actor without a GPU, where there are that many
_log = logging.getLogger("prebake")


class _Actor:
    def __init__(self, device: str, threads: int, place: tuple[str, list[str], str | None] | None) -> None:
        self._device, self._threads = device, threads
        self._worker: Worker | None = None
        if place:
            os.chdir(place[0])
            sys.path[:] = place[1]
            os.environ.update({"HOME": place[2]} if place[2] else {})

    def native_bf16(self) -> bool:
        return has_native_bf16(resolve_device(self._device))

    def run(self, assignment: list[Any], chunk: bytes, entries: int) -> tuple[Reply | PrebakeError, int]:
        import ray

        try:
            if self._worker is None:
                with warnings.catch_warnings(action="ignore"):  # Ray's answer uses a call that Ray has deprecated
                    restarted = ray.get_runtime_context().was_current_actor_reconstructed
                self._worker = Worker(ray.get(assignment[0]), self._device, self._threads, restarted)
            return self._worker.run(chunk, lambda _: None), entries
        except PrebakeError as error:
            return error, entries


class _ClusterCores(Cores):
    """A cluster's cores, for hashing. The driver may be its smallest machine."""

    is_local = False

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self._stack = stack
        self._task: Any = None

    def processes_for(self, seconds: float) -> int:
        if self._task is None and seconds >= _WORTH_THE_CLUSTER:
            ray = import_extra("ray", "ray")
            self._stack.enter_context(session())
            self._cpus = min(int(ray.cluster_resources().get("CPU", 1)), _MOST_CALLS)
            # It asks for no CPU, since the actors may hold them all.
            self._task = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_call_with_settings)
        return self._cpus if self._task else 0

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        ray = import_extra("ray", "ray")
        try:
            return ray.get(self._task.remote(dict(fsspec.config.conf), function, *arguments))
        except ray.exceptions.RayError as error:
            raise _failure(error) from error


def _call_with_settings(settings: Mapping[str, Any], function: Callable[..., Any], *arguments: Any) -> Any:
    fsspec.config.conf.update(settings)
    return function(*arguments)


def _failure(error: Exception) -> EncoderError:
    cause = gist(getattr(error, "cause", None) or error)
    return EncoderError(f"A Ray worker failed ({cause}). Run the build again: finished work is kept.")


class OnRay(Workers):
    def __init__(self, device: object, workers: int | None) -> None:
        if (device := str(device)) not in ("auto", "all", "cpu", "cuda"):
            raise InputError(f"Ray assigns the GPUs, so the device must be 'auto', 'cuda' or 'cpu', not {device!r}.")
        self._ray, self._asked, self._workers = import_extra("ray", "ray"), device, workers
        self.device, self._stack = torch.device("cpu"), ExitStack()
        self._packed_assignment: Any = None
        self._actors: list[Any] = []
        self._starting: dict[Any, Any] = {}

    def native_bf16(self) -> bool:
        if not has_cluster():
            return has_native_bf16(resolve_device("auto" if self._asked == "all" else self._asked))
        return bool(self._ray.get(self._ray.wait(list(self._launch()))[0][0]))

    def hashing_cores(self) -> Cores:
        return _ClusterCores(self._stack) if has_cluster() else self.cores

    def _launch(self) -> dict[Any, Any]:
        """Make the actors unless they exist. Returns each that has not yet answered, by its first call."""
        if self._actors:
            return self._starting
        ray, home = self._ray, os.environ.get("HOME")
        place = None if has_cluster() else (os.getcwd(), list(sys.path), home)
        self._stack.enter_context(session())
        gpus, cpus = (int(ray.cluster_resources().get(name, 0)) for name in ("GPU", "CPU"))
        on_gpus = self._asked == "cuda" or (self._asked != "cpu" and gpus > 0)
        if on_gpus and not gpus and (place or not self._workers):
            raise InputError("Ray has no GPU. Use the device 'cpu' or, for a cluster that will grow, give workers.")
        count = self._workers or (gpus if on_gpus else max(cpus // _CORES, min(cpus, 2), 1))
        smallest = min((node["Resources"]["CPU"] for node in ray.nodes() if "CPU" in node["Resources"]), default=1)
        cores = max(1, min(cpus // count, _CORES, int(smallest)))
        needs = {"num_gpus": 1, "num_cpus": 0} if on_gpus else {"num_cpus": cores}
        kind = ray.remote(max_restarts=_RETRIES, max_task_retries=_RETRIES, **needs)(_Actor)
        self._actors = [kind.remote("cuda" if on_gpus else "cpu", cores, place) for _ in range(count)]
        self._pool = ray.util.ActorPool([])
        for actor in self._actors:
            self._stack.callback(ray.kill, actor)
        _log.info("Ray: %s, each with %s", counted(count, "worker"), "a GPU" if on_gpus else counted(cores, "core"))
        self._starting = {actor.native_bf16.remote(): actor for actor in self._actors}
        return self._starting

    def _start(self, plan: Plan) -> int:
        self._launch()
        self._packed_assignment = self._packed_assignment or self._ray.put(self._assignment(plan))
        return len(self._actors)

    def _hand_out(
        self,
        requests: Iterator[Request],
        encoders: Sequence[PreparedEncoder],
        allowed: float,
        advance: Callable[[int], None],
    ) -> Reply:
        try:
            return self._exchange(requests, allowed, advance)
        except (self._ray.exceptions.RayActorError, self._ray.exceptions.OutOfMemoryError) as error:
            raise EncoderError(f"{_failure(error)} {advice_for_workers(encoders)}") from error
        except self._ray.exceptions.RayError as error:
            raise _failure(error) from error

    def _exchange(self, requests: Iterator[Request], allowed: float, advance: Callable[[int], None]) -> Reply:
        starting, total, chunk = self._starting, Reply(), next(requests, None)
        while chunk or self._pool.has_next():
            # An actor gets work only once it runs, so that one which is never placed holds nothing up.
            if starting:
                for call in self._ray.wait(list(starting), num_returns=len(starting), timeout=0.1)[0]:
                    self._ray.get(call)
                    self._pool.push(starting.pop(call))
            while chunk and self._pool.has_free():
                self._pool.submit(lambda actor, given: actor.run.remote([self._packed_assignment], *given), chunk)
                chunk = next(requests, None) if len(total.rejected) <= allowed else None
            try:
                result, entries = self._pool.get_next_unordered(0.1 if starting else None)
            except (TimeoutError, StopIteration):
                continue
            if isinstance(result, PrebakeError):
                raise result
            total.add(result)
            advance(entries)
        return total

    def close(self) -> None:
        self._stack.close()
        super().close()


def has_cluster() -> bool:
    return bool(import_extra("ray", "ray").is_initialized() or os.environ.get("RAY_ADDRESS"))


@contextmanager
def session() -> Iterator[None]:
    """A Ray that the caller started is used, and left running."""
    ray = import_extra("ray", "ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            if threading.current_thread() is threading.main_thread():  # Ray replaces this handler
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
            try:
                stack.enter_context(_joined() if has_cluster() else local_ray())
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Ray cannot be reached ({gist(error)}). Check RAY_ADDRESS.") from error
        yield


@contextmanager
def _joined() -> Iterator[None]:
    with import_extra("ray", "ray").init(logging_level=logging.WARNING):
        yield


@contextmanager
def local_ray() -> Iterator[None]:
    """On loopback, with no dashboard, usage statistics or cloud look-ups."""
    ray = import_extra("ray", "ray")
    constants = ray._private.ray_constants
    clustered = getattr(constants, "ENABLE_RAY_CLUSTER", True)
    with tempfile.TemporaryDirectory(prefix="prebake-") as home, ExitStack() as stack:
        # Even with statistics off, Ray asks the clouds' metadata services where it is, unless HOME has this file.
        Path(home, "ray_bootstrap_config.yaml").write_bytes(b"{}")
        settings = {"HOME": home, "USERPROFILE": home}  # the second is Windows'
        settings |= {"PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
        # Despite its name, this is what keeps Ray to loopback on every system.
        with _environment(settings | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}):
            constants.ENABLE_RAY_CLUSTER = False
            stack.callback(setattr, constants, "ENABLE_RAY_CLUSTER", clustered)
            stack.callback(ray.shutdown)
            ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
        yield


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
