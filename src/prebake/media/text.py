"""Text as people save it."""

import re

from prebake.media import limits
from prebake.media.limits import Unusable

# The encodings that the bytes prove, by a mark or by being valid.
_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# Those that are only ever a guess, with the names that people know them by.
_GUESSED = {
    "utf-16-le": "UTF-16",
    "utf-16-be": "UTF-16",
    "cp1252": "Windows-1252",
    "cp932": "Shift-JIS",
    "gb18030": "GBK",
}
_PADDING = re.compile(r'(?<!\0)\0++(?=[\r\n\t,;|"]|\Z)')  # as fixed-width exports leave after a line or a cell
_DOS_END_OF_FILE = "\x1a"
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\0-\x08\x0e-\x1f\x7f]")
_ELEMENT = re.compile(r"<([A-Za-z][\w-]*)[ >]")
_HEADING = re.compile(r"#{1,6} \w.*|[*_]*[^\W\d][\w ]{2,40}[*_]*:[*_]*")
# What captioning models call the parts of a description. Other labels, such as "short:", mark alternatives.
_PART = re.compile(
    r"[-* ]*(?:main )?(subject|scene|setting|background|foreground|style|light|camera|composition|colou?r|mood|action)"
    r"[\w ]{0,16}\**:",
    re.IGNORECASE,
)
_NOT_TEXT = "it is not text in UTF-8, UTF-16, Windows-1252, Shift-JIS or GBK. Save it as UTF-8"


def decode_text(content: bytes) -> tuple[str, str | None]:
    """The text with \\n for every line end, and a warning if its encoding is a guess or it is odd. Raises Unusable."""
    encoding = _encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise Unusable(_NOT_TEXT) from error
    # ASCII bytes are the same text in each of the 8-bit encodings.
    is_guess = encoding in _GUESSED and not (text.isascii() and len(text) == len(content))

    text = _PADDING.sub("", text).lstrip("\ufeff").removesuffix(_DOS_END_OF_FILE)
    controls = _CONTROL.findall(text)
    if "\0" in controls or len(controls) > 1 + len(text) // 20:
        raise Unusable(_NOT_TEXT)

    warning = None
    if is_guess:
        warning = f"the text is not UTF-8 and was read as {_GUESSED[encoding]}. If that is wrong, save it as UTF-8"
    elif controls:
        warning = f"the text has the control character U+{ord(controls[0]):04X}. Remove it, and save it as UTF-8"
    return text.replace("\r\n", "\n").replace("\r", "\n"), warning


def _encoding_of(content: bytes) -> str:
    import chardet  # here, since most processes that import this module decode no text

    found = chardet.detect(
        content,
        max_bytes=len(content) + 1,  # a long table's first accent may be in its last row
        include_encodings=[*_CERTAIN, *_GUESSED],
        no_match_encoding="utf-8",
        empty_input_encoding="utf-8",
        compat_names=False,
    )
    # One control character makes a short caption binary to chardet, which then ignores no_match_encoding.
    return found["encoding"] or "utf-8"


def clean_caption(caption: str) -> str:
    if len(caption) > limits.CAPTION_BYTES:
        raise Unusable(f"its caption is longer than {limits.CAPTION_BYTES:,} characters. Shorten it")
    caption = caption.rstrip("\0").strip()
    return caption if caption.isascii() else _SURROGATE.sub("\ufffd", caption)


def split_captions(text: str, lines: str) -> tuple[str, ...]:
    """A sidecar's captions. Only \\n ends a line: U+2028 and its kind stay inside their caption.

    `lines` is one of a folder's rules, or "every" for alternatives among which no outline is looked for.
    """
    text = text.strip()
    if not text:
        return ()
    if lines == "whole" or "\n" not in text or _is_a_block(text):
        return (text,)
    captions = tuple(line.strip() for line in text.split("\n") if line.strip())
    if lines == "first":
        return captions[:1]
    return (text,) if lines == "alternatives" and _is_outline(captions) else captions


def _is_a_block(text: str) -> bool:
    """Whether it is JSON, XML or a fenced block, of which a line alone is nothing. The JSON need not be valid."""
    first, _, rest = text.partition("\n")
    if element := _ELEMENT.match(first):
        return rest.endswith(">") and f"</{element[1]}>" in text and not rest.lstrip().startswith(element[0])
    if first.startswith("```"):
        return first.count("```") == 1 and rest.endswith("```")
    is_open = sum(map(first.count, "{[")) > sum(map(first.count, "}]"))
    return is_open and text[0] + text[-1] in ("{}", "[]")


def _is_outline(lines: tuple[str, ...]) -> bool:
    """Whether the lines are the parts of one description, as in YAML or Markdown."""
    if any(map(_HEADING.fullmatch, lines[:-1])):
        return True
    return len({found[1].lower() for line in lines if (found := _PART.match(line))}) > 1


def storable(name: str) -> str:
    """A file's name with any bytes that are not UTF-8 spelled as escapes."""
    if name.isascii():
        return name
    try:
        return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:  # half a surrogate pair, as Windows and JSON allow
        return name.encode("utf-8", "backslashreplace").decode()
