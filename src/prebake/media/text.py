"""Text as people save it."""

import codecs
import re

from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.media.utf16 import read_utf16

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PADDING = re.compile(r"(?<!\0)\0++(?=[\r\n]|\Z)")  # as fixed-width exports leave
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\0-\x08\x0e-\x1f\x7f]")
_PLAIN = bytes([10, 13, *range(32, 127)])
_NOT_TEXT = "it is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8"


def decode_text(content: bytes) -> tuple[str, str | None]:
    """The text with \\n for every line end, and a warning if the encoding had to be guessed or the text is odd."""
    warning = None
    if not content.translate(None, _PLAIN) and content.count(b"0") * 4 < len(content):
        text = content.decode()
    else:
        text, guess = _decode(content)
        controls = _CONTROL.findall(text)
        if "\0" in controls or len(controls) > 1 + len(text) // 20:
            raise Unusable(_NOT_TEXT)
        if guess:
            warning = f"the text is not UTF-8 and was read as {guess}. If that is wrong, save it as UTF-8"
        elif controls:
            warning = f"the text has the control character U+{ord(controls[0]):04X}. Remove it, and save it as UTF-8"
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text, warning


def _decode(content: bytes) -> tuple[str, str | None]:
    marked = next((encoding for mark, encoding in _MARKS if content.startswith(mark)), None)
    text, guess = _read(content, marked or "utf-8"), None
    if text is None and not marked:
        text, guess = _read(content, "cp1252"), "Windows-1252"
    if not marked and not content.startswith(codecs.BOM_UTF8):
        doubted = text is None or bool(_CONTROL.search(text)) or content.endswith(b"\n\0")
        if wide := read_utf16(content, doubted, guess is None):
            return _PADDING.sub("", wide), "UTF-16"
    if text is None:
        raise Unusable(_NOT_TEXT)
    return text, guess


def _read(content: bytes, encoding: str) -> str | None:
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        return None
    return _PADDING.sub("", text).lstrip("\ufeff").removesuffix("\x1a")  # DOS's end of file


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
