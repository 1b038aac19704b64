"""Commands that are shown for the user to paste into a shell."""

import re
import shlex
import sys
from collections.abc import Iterable

# Without the comma and the @, which PowerShell acts on, and the backslash, which Git Bash does.
_PLAIN_ON_WINDOWS = re.compile(r"[A-Za-z0-9_./:=+-]+")
_BACKSLASHES_BEFORE_A_QUOTE = re.compile(r'(\\+)(?="|\Z)')


def command_line(words: Iterable[str]) -> str:
    if sys.platform == "win32":
        return " ".join(map(_quoted_for_windows, words))
    return shlex.join(words)


def _quoted_for_windows(word: str) -> str:
    """cmd knows no single quotes, and `subprocess.list2cmdline` would leave an & or a | bare."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    escaped = _BACKSLASHES_BEFORE_A_QUOTE.sub(r"\1\1", word).replace('"', '""')
    return f'"{escaped}"'
