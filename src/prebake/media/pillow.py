"""Pillow's process-wide switches, held our way while any thread decodes."""

import threading

from PIL import Image, ImageFile

_lock = threading.Lock()
_users = 0
_theirs: tuple[bool, int | None] = (False, None)


def hold_switches() -> None:
    """Trainers often tell Pillow to fill a cut-off file with grey, and its size limit is below ours."""
    global _users, _theirs
    with _lock:
        if not _users:
            _theirs = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
            ImageFile.LOAD_TRUNCATED_IMAGES = False
            Image.MAX_IMAGE_PIXELS = None
        _users += 1


def release_switches() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = _theirs
