"""Text as people save it."""

import codecs
import re

from prebake.media import limits
from prebake.media.limits import Unusable

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PADDING = re.compile(r"(?<!\0)\0++(?=[\r\n]|\Z)")  # as fixed-width exports leave
_SURROGATE = re.compile("[\ud800-\udfff]")


def decode_text(content: bytes) -> tuple[str, str | None]:
    """The text with \\n for every line end, and a warning if the encoding had to be guessed."""
    if content.isascii() and 0 not in content:
        text, guess = content.decode(), None
    else:
        text, guess = _decode(content)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text, guess and f"the text is not UTF-8 and was read as {guess}. If that is wrong, save it as UTF-8"


def _decode(content: bytes) -> tuple[str, str | None]:
    marked = next((encoding for mark, encoding in _MARKS if content.startswith(mark)), None)
    if marked:
        trials: list[tuple[str, str | None]] = [(marked, None)]
    elif 0 in content and abs(lean := content[1::2].count(0) - content[::2].count(0)) * 4 >= len(content):
        trials = [("utf-16-le" if lean > 0 else "utf-16-be", "UTF-16")]  # most of its characters are Latin
    else:
        trials = [("utf-8-sig", None), ("cp1252", "Windows-1252")]
    for encoding, guess in trials:
        try:
            text = _PADDING.sub("", content.decode(encoding))
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.lstrip("\ufeff"), guess
    raise Unusable("it is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8")


def clean_caption(caption: str) -> str:
    if len(caption) > limits.CAPTION_BYTES:
        raise Unusable(f"its caption is longer than {limits.CAPTION_BYTES:,} characters. Shorten it")
    caption = caption.rstrip("\0").strip()
    return caption if caption.isascii() else _SURROGATE.sub("\ufffd", caption)


def split_captions(text: str, lines: str) -> tuple[str, ...]:
    """A sidecar's captions. Only \\n ends a line: U+2028 and its kind stay inside their caption."""
    text = text.strip()
    if lines == "whole" or "\n" not in text:
        return (text,) if text else ()
    found = tuple(filter(None, map(str.strip, text.split("\n"))))
    return found[:1] if lines == "first" else found


def storable(name: str) -> str:
    """A file's name with any bytes that are not UTF-8 spelled as escapes."""
    if name.isascii():
        return name
    try:
        return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:  # half a surrogate pair, as Windows and JSON allow
        return name.encode("utf-8", "backslashreplace").decode()
