"""What the page needs in order to save its marked pictures as a list for `--exclude-from`."""

import glob

from prebake._shell import command_line
from prebake.errors import printable
from prebake.store.storage.base import Storage

LIST_NAME = "exclude.txt"
_BYTE_ORDER_MARK = "\ufeff"


def exact_pattern(id: str) -> str:
    """A line of such a list, for `fnmatch`. It survives being stripped, and is no comment."""
    pieces = []
    for place, character in enumerate(id):
        is_first, is_last = place == 0, place == len(id) - 1
        if printable(character) != character:  # neither a line nor the page can hold it
            pieces.append("?")
        elif (character.isspace() and (is_first or is_last)) or (character in ("#", _BYTE_ORDER_MARK) and is_first):
            pieces.append(f"[{character}]")
        else:
            pieces.append(glob.escape(character))
    return "".join(pieces)


def update_command(storage: Storage) -> str:
    return command_line(["prebake", "update", storage.label, "--exclude-from", LIST_NAME])
