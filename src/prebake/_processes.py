"""The pool of processes, for work that would hold the GIL or that needs a device of its own.

They are plain subprocesses, since multiprocessing would run the user's script again in each.
"""

import copyreg
import io
import logging
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, NoReturn, Self, TypeVar

import numpy as np

Result = TypeVar("Result")


class ProcessEnded(RuntimeError):
    """A process died before it answered. `status` is its exit status, or minus the signal that killed it."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        return f"a worker process ended with status {self.status}"


class PoolClosed(RuntimeError):
    """The pool was closed before a call, or during it."""


class ProcessPool:
    """Up to `count` processes, each started when it is first needed. For use from many threads."""

    def __init__(self, count: int, *, env: Mapping[str, str] | None = None) -> None:
        self._count = count
        self._env = dict(env or {})
        self._changed = threading.Condition()
        self._processes: list[_Process] = []
        self._idle: list[_Process] = []
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def call(
        self, function: Callable[..., Result], *arguments: Any, on_progress: Callable[[int], None] | None = None
    ) -> Result:
        """Runs a module-level function in an idle process, and returns or raises what it does.

        `on_progress` is called on this thread for each `report_progress` of the function.
        """
        request = _pack((function, arguments))
        process = self._take()
        try:
            reply = process.ask(request, on_progress)
        except BaseException as error:  # it has died, or is still at work that nobody will collect
            self._discard(process)
            if self._closed and isinstance(error, ProcessEnded):
                raise PoolClosed("The pool of processes was closed during the call.") from None
            raise
        self._give_back(process)
        match reply:
            case ("error", raised, trace):
                raise raised from RuntimeError(f"In the worker process:\n{trace}")
        result: Result = reply[1]
        return result

    def close(self) -> None:
        """Ends every process. One that is busy unwinds first, so its `finally` blocks run."""
        with self._changed:
            self._closed = True
            processes = list(self._processes)
            idle, self._idle = self._idle, []
            self._changed.notify_all()
        for process in processes:
            process.stop()
        for process in idle:
            self._discard(process)
        for process in processes:  # a busy one is discarded by the thread that is reading from it
            process.wait()

    def _take(self) -> "_Process":
        with self._changed:
            while not self._closed:
                if self._idle:
                    return self._idle.pop()
                if len(self._processes) < self._count:
                    self._processes.append(_Process(self._env))
                    return self._processes[-1]
                self._changed.wait()
        raise PoolClosed("The pool of processes is closed.")

    def _give_back(self, process: "_Process") -> None:
        with self._changed:
            if not self._closed:
                self._idle.append(process)
                self._changed.notify()
                return
        self._discard(process)

    def _discard(self, process: "_Process") -> None:
        process.stop()
        process.close_replies()
        process.wait()
        with self._changed:
            self._processes.remove(process)
            self._changed.notify()


@contextmanager
def terminate_gently() -> Iterator[None]:
    """Make SIGTERM unwind as Ctrl-C does, so that finished work is kept. The program's own handler wins."""
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    if ours:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


# The parent's end of one process

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from prebake._processes import _serve; _serve()"
_SOCKETS_SCATTER = hasattr(socket.socket, "recvmsg_into")  # not on Windows
_SOCKET_BUFFER = 4 << 20  # the system may allow less
_MOST_BUFFERS_A_READ = 1024  # IOV_MAX


class _Process:
    def __init__(self, env: Mapping[str, str]) -> None:
        # A socket fills all of a reply's buffers in one system call. A pipe takes the GIL back for every piece.
        self._socket: socket.socket | None = None
        if not _SOCKETS_SCATTER:
            self._child = _start(subprocess.PIPE, env)
            return
        self._socket, childs_end = socket.socketpair()
        with childs_end:
            for end in (self._socket, childs_end):
                end.setblocking(True)  # whatever the user's `socket.setdefaulttimeout`
            with suppress(OSError):
                childs_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            self._child = _start(childs_end.fileno(), env)

    def ask(self, request: list[memoryview], on_progress: Callable[[int], None] | None) -> tuple[Any, ...]:
        assert self._child.stdin is not None
        with suppress(OSError, ValueError):  # it has ended or been stopped, which reading will show
            _write(self._child.stdin, request)
        while True:
            try:
                message = _read(self._fill)
            except (EOFError, OSError):
                raise ProcessEnded(self.wait()) from None
            reply: tuple[Any, ...] = _unpack(message)
            if reply[0] != "progress":
                return reply
            if on_progress is not None:
                on_progress(reply[1])

    def _fill(self, buffers: list[memoryview]) -> None:
        if self._socket is None:
            _fill_from_pipe(self._child.stdout, buffers)
        else:
            _fill_from_socket(self._socket, buffers)

    def stop(self) -> None:
        if sys.platform != "win32":  # there it would not unwind. It watches for its input's end instead
            self._child.terminate()
        assert self._child.stdin is not None
        with suppress(OSError):  # this also ends one whose function has replaced the signal's handler
            self._child.stdin.close()

    def close_replies(self) -> None:
        replies = self._socket or self._child.stdout
        assert replies is not None
        replies.close()

    def wait(self) -> int:
        return self._child.wait()


def _start(stdout: int, env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-c", _SERVE, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=stdout,
        env={**os.environ, **env},
        # Ctrl-C is for the parent, which ends its processes in order.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


# Messages: the number of parts, their sizes, a pickle, and the arrays that were left out of it

_NUMBER = struct.Struct("<Q")
_SMALL_ARRAY = 4096  # bytes; cheaper to copy inside the pickle than to give a buffer of its own


def _pack(message: object) -> list[memoryview]:
    arrays: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        content = buffer.raw()
        if content.nbytes <= _SMALL_ARRAY:
            return True
        arrays.append(content)
        return False

    pickled = io.BytesIO()
    pickler = pickle.Pickler(pickled, protocol=5, buffer_callback=stays_in_pickle)
    pickler.dispatch_table = copyreg.dispatch_table | {np.ndarray: _reduce_array}
    pickler.dump(message)
    parts = [pickled.getbuffer(), *arrays]
    sizes = [part.nbytes for part in parts]
    return [memoryview(struct.pack(f"<{1 + len(sizes)}Q", len(sizes), *sizes)), *parts]


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """numpy would keep a strided array inside the pickle, and a read-only one read-only."""
    if not (array.flags.c_contiguous and array.flags.writeable):
        array = array.copy()
    return array.__reduce_ex__(5)


def _unpack(parts: list[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def _write(pipe: IO[bytes], parts: list[memoryview]) -> None:
    for part in parts:
        pipe.write(part)
    pipe.flush()


def _read(fill: Callable[[list[memoryview]], None]) -> list[memoryview]:
    count = memoryview(bytearray(_NUMBER.size))
    fill([count])
    sizes = memoryview(bytearray(_NUMBER.size * _NUMBER.unpack(count)[0]))
    fill([sizes])
    parts = [np.empty(size, np.uint8).data for (size,) in _NUMBER.iter_unpack(sizes)]  # a bytearray would be zeroed
    fill(parts)
    return parts


def _fill_from_pipe(pipe: Any, buffers: list[memoryview]) -> None:
    for buffer in buffers:
        if pipe.readinto(buffer) < buffer.nbytes:
            raise EOFError


def _fill_from_socket(source: socket.socket, buffers: list[memoryview]) -> None:
    unfilled = list(buffers)
    while unfilled:
        received = source.recvmsg_into(unfilled[:_MOST_BUFFERS_A_READ], 0, socket.MSG_WAITALL)[0]
        if not received:
            raise EOFError
        while unfilled and received >= unfilled[0].nbytes:
            received -= unfilled.pop(0).nbytes
        if received:  # a signal cut the read short
            unfilled[0] = unfilled[0][received:]


# The child's end

_PARENT_CHECK_SECONDS = 0.25
_replies: IO[bytes] | None = None  # None in any other process, and once this one has been told to stop
_replying = threading.Lock()


def report_progress(count: int) -> None:
    """Passes `count` to the `on_progress` of the call that is running. Outside a pool's process it does nothing."""
    _reply(_pack(("progress", count)))


def _reply(parts: list[memoryview]) -> None:
    with _replying, suppress(OSError):  # the parent has gone, or has stopped listening
        if _replies is not None:
            _write(_replies, parts)


def _serve() -> NoReturn:
    global _replies
    status = 1
    try:
        # The function gets an empty standard input, and what it prints goes to standard error.
        requests = os.fdopen(os.dup(0), "rb")
        _replies = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        logging.basicConfig(format="%(message)s")
        signal.signal(signal.SIGTERM, _unwind)
        threading.Thread(target=_stop_when_orphaned, args=(os.getppid(), requests), daemon=True).start()
        while True:
            _reply(_answer(_read(lambda buffers: _fill_from_pipe(requests, buffers))))
    except EOFError:
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)  # torch takes a second to tear down


def _answer(request: list[memoryview]) -> list[memoryview]:
    try:
        function, arguments = _unpack(request)
        return _pack(("result", function(*arguments)))
    except Exception as error:
        return _pack(("error", _portable(error), traceback.format_exc()))


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _unwind(number: int, frame: object) -> NoReturn:
    global _replies
    signal.signal(signal.SIGTERM, lambda number, frame: None)  # a second one must not cut the clean-up short
    _replies = None  # a reply may be half written
    raise SystemExit(128 + number)


def _stop_when_orphaned(parent: int, requests: IO[bytes]) -> None:
    """An idle process sees its input end. This is for a busy one."""
    if sys.platform == "win32":  # where a parent's id outlives it, and `os.kill` runs no handler
        import _winapi
        import msvcrt

        with suppress(OSError):
            while True:
                _winapi.PeekNamedPipe(msvcrt.get_osfhandle(requests.fileno()))
                time.sleep(_PARENT_CHECK_SECONDS)
        signal.raise_signal(signal.SIGTERM)
    else:
        while os.getppid() == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
