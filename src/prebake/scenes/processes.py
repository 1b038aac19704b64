"""Rendering in other processes, since shading holds the GIL."""

import threading
from typing import Any

from prebake._processes import ProcessEnded, ProcessPool
from prebake.errors import EncoderError
from prebake.scenes.layout import Settings
from prebake.scenes.render import render_sample
from prebake.store.tensor import Array


class Renderers:
    """For use from many threads. A process starts when it is first needed."""

    def __init__(self, settings: Settings, processes: int) -> None:
        self._settings = settings
        self._pool = ProcessPool(processes, env={"OPENBLAS_NUM_THREADS": "1"}) if processes > 1 else None
        self._rendering_here = threading.Lock()
        self._last = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderers, (self._settings, 1)  # a builder's workers are the parallel processes already

    def sample(self, index: int) -> dict[str, Array]:
        """One thread asks for each of a row's tensors in turn, so it keeps its last sample."""
        if getattr(self._last, "index", None) != index:
            self._last.sample = self._render(index)
            self._last.index = index
        sample: dict[str, Array] = self._last.sample
        return sample

    def _render(self, index: int) -> dict[str, Array]:
        if self._pool is None:
            with self._rendering_here:
                return render_sample(self._settings, index)
        try:
            # The settings list every texture, so they go only to a process that turns out to lack them.
            sample = self._pool.call(_render_with_kept_settings, index)
            if sample is None:
                sample = self._pool.call(_keep_settings_and_render, self._settings, index)
        except ProcessEnded as ended:
            raise EncoderError(
                f"The process rendering scene {index} ended with status {ended.status}. Run the build again."
            ) from None
        return sample

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()


_kept_settings: Settings | None = None  # in a pool's process, which serves one `Renderers`


def _render_with_kept_settings(index: int) -> dict[str, Array] | None:
    if _kept_settings is None:
        return None
    return render_sample(_kept_settings, index)


def _keep_settings_and_render(settings: Settings, index: int) -> dict[str, Array]:
    global _kept_settings
    _kept_settings = settings
    return render_sample(settings, index)
