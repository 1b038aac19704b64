"""Ray actors as workers. Ray places them, restarts them and retries their calls."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from prebake._devices import resolve_device
from prebake.builder.executors.chunks import Outcome
from prebake.builder.executors.ray_session import has_cluster, session
from prebake.builder.executors.worker import Worker, briefing
from prebake.builder.executors.workers import Workers
from prebake.builder.plan import Plan
from prebake.encoders.models.precision import has_native_bf16
from prebake.errors import EncoderError, InputError, PrebakeError, counted, gist, import_extra

_RETRIES = 3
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

    def run(self, brief: list[Any], chunk: bytes, entries: int) -> tuple[Outcome | PrebakeError, int]:
        import ray

        try:
            if self._worker is None:
                with warnings.catch_warnings(action="ignore"):  # Ray's answer uses a call that Ray has deprecated
                    restarted = ray.get_runtime_context().was_current_actor_reconstructed
                self._worker = Worker(ray.get(brief[0]), self._device, self._threads, restarted)
            return self._worker.run(chunk, lambda _: None), entries
        except PrebakeError as error:
            return error, entries


class OnRay(Workers):
    def __init__(self, device: object, workers: int | None) -> None:
        if (device := str(device)) not in ("auto", "all", "cpu", "cuda"):
            raise InputError(f"Ray assigns the GPUs, so the device must be 'auto', 'cuda' or 'cpu', not {device!r}.")
        self._ray, self._asked, self._workers = import_extra("ray", "ray"), device, workers
        self.device, self._stack = torch.device("cpu"), ExitStack()
        self._brief: Any = None
        self._actors: list[Any] = []
        self._starting: dict[Any, Any] = {}

    def native_bf16(self) -> bool:
        if not has_cluster():
            return has_native_bf16(resolve_device("auto" if self._asked == "all" else self._asked))
        return bool(self._ray.get(self._ray.wait(list(self._launch()))[0][0]))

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
        self._brief = self._brief or self._ray.put(briefing(self._blueprint, self._storage, plan))
        return len(self._actors)

    def _hand_out(self, work: Iterator[tuple[bytes, int]], allowed: float, advance: Callable[[int], None]) -> Outcome:
        try:
            return self._exchange(work, allowed, advance)
        except self._ray.exceptions.RayError as error:
            cause = gist(getattr(error, "cause", None) or error)
            raise EncoderError(f"A Ray worker failed ({cause}). Run the build again: finished work is kept.") from error

    def _exchange(self, work: Iterator[tuple[bytes, int]], allowed: float, advance: Callable[[int], None]) -> Outcome:
        starting, total, chunk = self._starting, Outcome(), next(work, None)
        while chunk or self._pool.has_next():
            # An actor gets work only once it runs, so that one which is never placed holds nothing up.
            if starting:
                for call in self._ray.wait(list(starting), num_returns=len(starting), timeout=0.1)[0]:
                    self._ray.get(call)
                    self._pool.push(starting.pop(call))
            while chunk and self._pool.has_free():
                self._pool.submit(lambda actor, given: actor.run.remote([self._brief], *given), chunk)
                chunk = next(work, None) if len(total.rejected) <= allowed else None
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
