"""Joining a Ray cluster, or starting a local Ray that talks to nobody."""

import logging
import os
import signal
import site
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prebake.errors import InputError, gist, import_extra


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
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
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
