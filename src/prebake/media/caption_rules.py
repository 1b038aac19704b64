"""Caption variants: pure functions of a caption's text, the seed and the variant's number."""

import math
import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import Any, NamedTuple

import xxhash

from prebake.errors import InputError, fraction, whole_number
from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.media.text import clean_caption

_BRACES = re.compile(r"([{|}])")


@dataclass(frozen=True)
class CaptionRules:
    """How each caption becomes `variants` captions, among which a loader draws. Tags are what commas separate.

    Args:
        prefix: Goes before each caption, with a space. It is never shuffled or dropped, nor is `suffix`.
        shuffle: Give each variant its own order of the tags.
        keep: How many of the caption's own leading tags stay as they are.
        tag_dropout: The chance that a variant lacks each of the other tags.
        wildcards: Replace `{a|b}` by one of its choices. `{{` and `}}` are plain braces.
        keep_trigger: Make caption dropout leave the prefix, the kept tags and the suffix.
    """

    prefix: str = ""
    suffix: str = ""
    variants: int = 1
    shuffle: bool = False
    keep: int = 0
    tag_dropout: float = 0.0
    wildcards: bool = False
    _: KW_ONLY
    keep_trigger: bool = False

    def __post_init__(self) -> None:
        checked = {
            "prefix": _checked_text("prefix", self.prefix, self.wildcards),
            "suffix": _checked_text("suffix", self.suffix, self.wildcards),
            "variants": whole_number("The number of caption variants", self.variants),
            "keep": whole_number("The number of kept tags", self.keep, 0),
            "tag_dropout": fraction("tag_dropout", self.tag_dropout),
            **{name: bool(getattr(self, name)) for name in ("shuffle", "wildcards", "keep_trigger")},
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.variants > limits.CAPTION_VARIANTS:
            raise InputError(f"A row may have {limits.CAPTION_VARIANTS:,} caption variants, not {self.variants:,}.")


class StatedRules(CaptionRules):
    """From flags, of which even one that is given its default overrules a trainer's config."""

    def __init__(self, **stated: Any) -> None:
        super().__init__(**stated)
        self.stated = frozenset(stated)


class Marks(NamedTuple):
    """How tags are written. Trainers' configs may have other ways than the usual one."""

    separator: str = ","
    joiner: str = ", "
    fixed: str = ""  # the tags before it stay, in place of `keep`, and so do those after a second one
    group: str = ""  # joins tags that move as one, and becomes the separator
    gap: str = " "  # after the prefix


def _checked_text(name: str, text: object, wildcards: bool) -> str:
    if not isinstance(text, str):
        raise InputError(f"The caption {name} must be text, not {text!r}.")
    try:
        if wildcards:
            _expanded(text, Random(0))
        return clean_caption(text)
    except Unusable as error:
        raise InputError(f"The caption {name} cannot be used: {error}.") from error


def is_random(rules: CaptionRules) -> bool:
    return rules.shuffle or rules.tag_dropout > 0 or rules.wildcards


def variants_of(captions: Sequence[str], rules: CaptionRules, marks: Marks, seed: int) -> tuple[str, ...]:
    """A row's captions under the rules. Equal ones repeat as far as their chances need. Raises Unusable."""
    count = rules.variants if is_random(rules) else 1
    if count > 1 and len(captions) * count > limits.CAPTION_VARIANTS:
        raise Unusable(
            f"its {len(captions):,} captions would have {len(captions) * count:,} variants, and a row may have "
            f"{limits.CAPTION_VARIANTS:,}. Ask for fewer (--caption-variants)"
        )
    texts = Counter(
        _variant(caption, rules, marks, _random(caption, seed, number))
        for caption in captions or ("",)
        for number in range(count)
    )
    common = math.gcd(*texts.values())
    return tuple(text for text, times in texts.items() for _ in range(times // common))


def trigger_of(caption: str, rules: CaptionRules, marks: Marks, seed: int) -> str:
    """What is left of a caption's first variant without the tags that may be dropped."""
    random = _random(caption, seed, 0)
    prefix, text, suffix = _with_choices(caption, rules, random)
    head, _, tail = _tags(text, rules.keep, marks)
    return _surrounded(prefix, marks.joiner.join(head + tail), suffix, marks)


def _random(caption: str, seed: int, number: int) -> Random:
    """Only its `random()` is used, which Python keeps the same in every version."""
    return Random(xxhash.xxh3_64_intdigest(b"%d %d " % (seed, number) + caption.encode()))


def _variant(caption: str, rules: CaptionRules, marks: Marks, random: Random) -> str:
    prefix, text, suffix = _with_choices(caption, rules, random)
    if rules.shuffle or rules.tag_dropout:
        head, free, tail = _tags(text, rules.keep, marks)
        if rules.shuffle:
            free.sort(key=lambda _: random.random())
        free = [tag for tag in free if random.random() >= rules.tag_dropout]
        text = marks.joiner.join(head + free + tail)
    return _surrounded(prefix, text, suffix, marks)


def _with_choices(caption: str, rules: CaptionRules, random: Random) -> list[str]:
    """The prefix, the caption and the suffix."""
    texts = [rules.prefix, caption, rules.suffix]
    return [_expanded(text, random).strip() for text in texts] if rules.wildcards else texts


def _tags(text: str, keep: int, marks: Marks) -> tuple[list[str], list[str], list[str]]:
    """Those that stay first, those that are free, and those that stay last."""

    def split(part: str) -> list[str]:
        return [tag.strip() for tag in part.split(marks.separator) if tag.strip()]

    if marks.fixed and marks.fixed in text:
        head, _, rest = text.partition(marks.fixed)
        free, _, tail = rest.partition(marks.fixed)
        return split(head), split(free), split(tail)
    tags = split(text)
    return tags[:keep], tags[keep:], []


def _surrounded(prefix: str, text: str, suffix: str, marks: Marks) -> str:
    if marks.group:
        text = text.replace(marks.group, marks.separator)
    text = f"{prefix}{marks.gap}{text}".strip() if text else prefix.rstrip(", ")
    if not text:
        return suffix.lstrip(", ")
    return text + suffix if suffix.startswith((",", ".", ";")) else f"{text} {suffix}".strip()


def _expanded(text: str, random: Random) -> str:
    """With one choice of each wildcard. They may nest, so within one a doubled brace is no escape."""
    levels = [[""]]  # the text so far, and then the choices so far of each open wildcard
    pieces = deque(filter(None, _BRACES.split(text)))
    while pieces:
        piece = pieces.popleft()
        is_inside = len(levels) > 1
        if piece in "{}" and not is_inside and pieces and pieces[0] == piece:
            levels[0][0] += pieces.popleft()
        elif piece == "{":
            levels.append([""])
        elif piece == "|" and is_inside:
            levels[-1].append("")
        elif piece == "}":
            if not is_inside:
                raise Unusable("its text has a } that no { opens. For a plain brace, write }}")
            choices = levels.pop()
            levels[-1][-1] += choices[int(random.random() * len(choices))]
        else:
            levels[-1][-1] += piece
    if len(levels) > 1:
        raise Unusable("its text has a { that no } closes. For a plain brace, write {{")
    return levels[0][0]
