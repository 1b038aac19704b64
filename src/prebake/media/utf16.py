"""Recognising UTF-16 that has no mark. Nearly any bytes decode as it, so the result must look like a language."""

import re
import unicodedata

_KANA = re.compile("[\u3041-\u30ff]")
_COMMON = re.compile("[\t\n\r -~\xa0-\xff\u200c\u200d\u2010-\u2027\u20ac\ufe0f\u2600-\u27bf\U0001f000-\U0001faff]+")
_HEX = re.compile(rb"[0-9a-fA-F\s]+")
_EAST_ASIAN = ("gb2312", "cp932", "euc_kr", "big5")  # each holds the characters that one language really uses


def read_utf16(content: bytes, doubted: bool, utf8: bool) -> str | None:
    """`doubted`: read any other way, it is not clean text. `utf8`: it is valid UTF-8, which takes more to overrule."""
    # The high bytes of Devanagari, Tamil and Telugu pass for white space.
    doubted |= any(
        half.count(high) * 4 >= max(len(half) * 3, 12)
        for half in (content[:512:2], content[1:512:2])
        for high in b"\t\v\f"
    )
    if utf8 and not doubted and (content.count(b"0") * 4 < len(content) or _HEX.fullmatch(content)):
        return None  # only kana, whose high byte is "0", can make a long text that passes for ASCII
    lean = content[1::2].count(0) - content[::2].count(0)
    found: list[tuple[float, str]] = []
    for encoding, latin in (("utf-16-le", lean), ("utf-16-be", -lean)):
        try:
            text = content.decode(encoding).rstrip("\0")
        except UnicodeDecodeError:
            continue
        rest = _COMMON.sub("", text[:4096])
        kana = len(_KANA.findall(rest))
        if doubted and _is_alphabetic(rest):
            found.append((3, text))
        elif _is_east_asian(rest) and (doubted or (kana > 1 and kana * 4 >= len(rest)) or (not utf8 and len(rest) > 7)):
            found.append((2 if kana else 1, text))
        elif doubted and latin * 4 >= len(content):  # most of its characters are Latin
            found.append((1.5 if latin > 1 else 0, text))
    return max(found, key=lambda each: each[0])[1] if found else None


def _is_alphabetic(text: str) -> bool:
    letters = set(text)
    known = all(each < "\u2000" and not unicodedata.category(each).startswith("C") for each in letters)
    return known and len({ord(each) >> 8 for each in letters}) <= 4


def _is_east_asian(text: str) -> bool:
    if any(unicodedata.category(each).startswith("C") for each in set(text)):
        return False
    return any(b"?" not in text.encode(encoding, "replace") for encoding in _EAST_ASIAN)
