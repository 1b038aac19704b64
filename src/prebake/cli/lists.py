"""Files with one thing on each line: validation prompts, ids, and patterns to exclude."""

import logging
import re

from prebake.errors import InputError, counted, printable
from prebake.media.limits import Unusable
from prebake.sources.base import Scan
from prebake.sources.captions.files import read_text
from prebake.sources.paths import place_at

_log = logging.getLogger("prebake")
# As sd-scripts and musubi-tuner have them after a prompt: --w 768 --h 512 --n blurry
_OPTIONS = re.compile(r"\s--[a-z]{1,4}\s.*")


def read_lines(what: str, name: str, comment: str = "#") -> list[str]:
    """Empty lines and those that start with `comment` are left out."""
    path = place_at(what, name)
    scan = Scan()
    if path.suffix.lower() in (".json", ".jsonl", ".toml", ".yaml", ".yml"):
        raise InputError(f"{path}: {what} must be plain text, with one on each line.")
    try:
        lines = [line.strip() for line in read_text(path, scan).split("\n")]
    except Unusable as error:
        raise InputError(f"{path}: {error}.") from error
    for warning in scan.warnings:
        _log.warning("warning: %s: %s.", printable(str(path)), warning.reason)
    return [line for line in lines if line and not line.startswith(comment)]


def read_prompts(name: str) -> list[str]:
    path = place_at("prompts", name)
    lines = read_lines("prompts", name)
    if not lines:
        raise InputError(f"{path} holds no prompt. Write one on each line.")
    if count := sum(bool(_OPTIONS.search(line)) for line in lines):
        _log.warning("warning: %s: options such as --w are cut from %s.", printable(str(path)), counted(count, "line"))
    return [_OPTIONS.sub("", line) for line in lines]
