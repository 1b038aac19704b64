"""What the file system says of a file, with a time that no overwrite can keep.

That is `st_ctime`, which on Windows is the time of creation instead. NTFS keeps the other too, but Python does not ask.
"""

import os
import sys
from typing import NamedTuple, Protocol


class FileState(Protocol):
    @property
    def st_mode(self) -> int: ...
    @property
    def st_size(self) -> int: ...
    @property
    def st_mtime_ns(self) -> int: ...
    @property
    def st_ctime_ns(self) -> int: ...
    @property
    def st_ino(self) -> int: ...


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _READ_ATTRIBUTES = 0x80  # which wakes no virus scanner, and downloads nothing from a cloud drive
    _SHARE_ALL = 7
    _OPEN_EXISTING = 3
    _FOLDERS_TOO = 0x02000000
    _BASIC_INFO = 0
    _NO_HANDLE = wintypes.HANDLE(-1).value
    _TICKS_BEFORE_1970 = 116_444_736_000_000_000  # of 100 ns, from 1601

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = wintypes.HANDLE

    class _BasicInfo(ctypes.Structure):
        _fields_ = (
            ("created", ctypes.c_int64),
            ("accessed", ctypes.c_int64),
            ("written", ctypes.c_int64),
            ("changed", ctypes.c_int64),
            ("attributes", wintypes.DWORD),
        )

    class _State(NamedTuple):
        st_mode: int
        st_size: int
        st_mtime_ns: int
        st_ctime_ns: int
        st_ino: int

    def file_state(path: str | os.PathLike[str]) -> FileState:
        handle = _kernel.CreateFileW(
            os.fspath(path), _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _FOLDERS_TOO, None
        )
        if handle == _NO_HANDLE:
            return os.stat(path)  # which raises the fitting error, or has other ways to ask
        descriptor = msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
        try:
            state, times = os.fstat(descriptor), _BasicInfo()
            # Where this fails, and on FAT, the time stays at 0.
            _kernel.GetFileInformationByHandleEx(
                wintypes.HANDLE(handle), _BASIC_INFO, ctypes.byref(times), ctypes.sizeof(times)
            )
        finally:
            os.close(descriptor)
        changed = (times.changed - _TICKS_BEFORE_1970) * 100 if times.changed else state.st_ctime_ns
        return _State(state.st_mode, state.st_size, state.st_mtime_ns, changed, state.st_ino)

    def entry_state(entry: os.DirEntry[str]) -> FileState:
        """A listing has neither that time nor the inode, and its sizes may be out of date."""
        return file_state(entry.path)

else:

    def file_state(path: str | os.PathLike[str]) -> FileState:
        return os.stat(path)

    entry_state = os.DirEntry.stat
