"""WebDataset tars."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prebake._problems import Kind
from prebake.errors import InputError, counted, listed, one_of
from prebake.media.limits import Unusable
from prebake.media.text import split_captions
from prebake.sources import arrangement, fields
from prebake.sources.base import Item, ItemBatch, Scan, Source, UniqueIds, batched
from prebake.sources.captions.json_text import parse_json
from prebake.sources.captions.sidecars import LINES
from prebake.sources.patterns import Paths, find_shards, label_of
from prebake.sources.references import by_input, checked_columns, reference_columns
from prebake.sources.splits import shard_splits
from prebake.sources.tars import Member, Packed, Tar, read_tars

ENDINGS = (".tar", ".tgz", ".tar.gz")
_CAPTIONS = ("txt", "caption", "text")
_TEXTS = (*_CAPTIONS, "json", "cls")
_ROLES = {name: role for role, names in fields.COMPANION_COLUMNS.items() for name in names}
_FIELD = re.compile(r"[a-z_]+")
_SHARED_KEY = "a key ends at the first dot, and the sample {} has a picture already. Give it a key of its own"


def _split_name(name: str) -> tuple[str, str]:
    """The key ends at the first dot of the base name."""
    folder, slash, base = name.rpartition("/")
    stem, _, suffix = base.partition(".")
    return folder + slash + stem, suffix.lower()


def is_text(name: str) -> bool:
    return _split_name(name)[1].removesuffix(".gz") in _TEXTS


@dataclass(frozen=True)
class WebDataset(Source):
    """Tars, plain or gzipped, read in place. `paths` may be a folder, a glob, or `shard-{000..099}.tar`.

    A sample is the members that share a key: a picture, and any of `.txt`, `.cls`, `.json`, `.mask.png` and
    `.control.png`. `caption_column` takes the caption from that key of the `.json` instead. References are members
    such as `.reference_0.png`, or those whose middle parts `reference_columns` lists.
    """

    paths: Paths
    caption_column: str | None = field(default=None, kw_only=True)
    default_caption: str = field(default="", kw_only=True)
    lines: str = field(default="alternatives", kw_only=True)
    splits: bool = field(default=True, kw_only=True)
    reference_columns: Sequence[str] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        one_of("lines", self.lines, LINES)

    def __str__(self) -> str:
        return label_of(self.paths)

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        return arrangement.with_labels(batched(self._items(scan)), scan, (), self.splits)

    def _items(self, scan: Scan) -> Iterator[Item]:
        shards = find_shards(self.paths, ENDINGS, scan)
        ids = UniqueIds()
        files = shards.files
        splits = shard_splits(shards, scan) if self.splits else {}
        scan.warn_all(
            shards.others.values(), "ignored: the source is read as WebDataset, and this is not a tar (see --layout)"
        )
        unread: Counter[str] = Counter()  # members, by suffix
        unseen = set(map(fields.column_key, checked_columns(self.reference_columns) or ()))
        scan.note(f"WebDataset, in {counted(len(files), 'tar')}")
        for name, tar in zip(files, read_tars(list(files.values()), scan, is_text), strict=True):
            if tar.fault:
                scan.reject(name, tar.fault)
            references = self._reference_fields(tar, scan)
            unseen.difference_update(references)
            for key, members in _samples(tar):
                item = Item(ids.claim(key, name), {}, split=splits.get(name, "train"))
                try:
                    is_last = tar.members[-1] in members.values()
                    if references:
                        _take_references(item, tar, members, references)
                    for suffix in _spare_pictures(members):
                        spare = members.pop(suffix)
                        scan.reject(ids.claim(spare.name, name), _SHARED_KEY.format(key), Kind.BADLY_DESCRIBED)
                    if tar.fault and is_last:
                        raise Unusable(f"{name} breaks off in or just after it")
                    unread.update(self._fill(item, tar, members, scan))
                    yield item
                except Unusable as error:
                    scan.reject(item.id, str(error))
        if unseen:
            raise InputError(f"No sample has a picture such as KEY.{listed(sorted(unseen), 1)}.png. Check the name.")
        for suffix, count in unread.items():
            scan.warn(f"*.{suffix}", f"ignored: {counted(count, 'member')} not read as a picture, caption or label")

    def _reference_fields(self, tar: Tar, scan: Scan) -> list[str]:
        """The middle parts of the names of this tar's references, in their order."""
        asked = checked_columns(self.reference_columns)
        if not (asked or scan.references):
            return []
        present = {own for member in tar.members if (own := _picture_field(_split_name(member.name)[1])) is not None}
        if asked:
            return list(dict.fromkeys(key for key in map(fields.column_key, asked) if key in present))
        return reference_columns(sorted(present), scan.references, asked)

    def _fill(self, item: Item, tar: Tar, members: dict[str, Member], scan: Scan) -> list[str]:
        """Returns the suffixes of the members that have no use."""
        texts, unread = {}, []
        for suffix, member in sorted(members.items(), key=lambda pair: pair[0].count(".")):
            middle, _, extension = suffix.rpartition(".")
            role = _ROLES.get(middle, "image") if extension in fields.MEDIA else None
            if role is None and suffix.removesuffix(".gz") not in _TEXTS:
                unread.append(suffix)
            elif role in item.inputs:
                scan.warn(member.name, f"ignored: the sample {item.id} has another {role}", Kind.SECOND_FILE)
            elif member.fault:
                raise Unusable(f"its .{suffix}: {member.fault}")
            elif role:
                item.inputs[role] = Packed.of(tar, member)
            else:
                texts[suffix.removesuffix(".gz")] = member.text or ""
                if member.warning:
                    scan.warn(item.id, f"its .{suffix}: {member.warning}", Kind.TEXT_ENCODING)
        described = parse_json(texts["json"]) if "json" in texts else {}
        item.metadata = described if isinstance(described, dict) else {"json": described}
        captions = [suffix for suffix in _CAPTIONS if suffix in texts]
        if captions and self.caption_column is None:
            item.captions = split_captions(texts[captions.pop(0)], self.lines)
        else:
            known = [fields.column_key(self.caption_column)] if self.caption_column else fields.CAPTION_COLUMNS
            column = fields.find_column(item.metadata, known) or ""
            item.captions = fields.caption_tuple(item.metadata.pop(column, None))
        item.captions = item.captions or fields.caption_tuple(self.default_caption)
        if label := texts.get("cls", "").strip():
            item.metadata["label"] = int(label) if label.removeprefix("-").isdecimal() and len(label) < 19 else label
        return unread + captions


def _picture_field(suffix: str) -> str | None:
    """`style` for the member a.style.png, and None for one that is no picture."""
    middle, _, extension = suffix.rpartition(".")
    return fields.column_key(middle) if extension in fields.MEDIA else None


def _take_references(item: Item, tar: Tar, members: dict[str, Member], names: Sequence[str]) -> None:
    """Out of `members`."""
    suffixes = {_picture_field(suffix): suffix for suffix in members}
    cells = {name: members.pop(suffixes[name]) if name in suffixes else None for name in names}
    for role, member in by_input(cells).items():
        if member.fault:
            raise Unusable(f"its {role}: {member.fault}")
        item.inputs[role] = Packed.of(tar, member)


def _spare_pictures(members: dict[str, Member]) -> list[str]:
    """The suffixes of pictures that would be lost. A field such as a.depth.png beside a.jpg is no sample."""
    parts = {suffix: suffix.rpartition(".") for suffix in sorted(members, key=lambda suffix: suffix.count("."))}
    pictures = [suffix for suffix, (middle, _, last) in parts.items() if last in fields.MEDIA and middle not in _ROLES]
    return [suffix for suffix in pictures[1:] if "." in pictures[0] or not _FIELD.fullmatch(parts[suffix][0])]


def _samples(tar: Tar) -> Iterator[tuple[str, dict[str, Member]]]:
    """Members need not be adjacent, as in a tar of an unsorted folder. A repeated suffix starts a new sample."""
    found: list[tuple[str, dict[str, Member]]] = []
    latest: dict[str, dict[str, Member]] = {}
    for member in tar.members:
        key, suffix = _split_name(member.name)
        if member.name.rpartition("/")[2].startswith(".") or key.startswith("__MACOSX/"):
            continue
        if key not in latest or suffix in latest[key]:
            latest[key] = {}
            found.append((key, latest[key]))
        latest[key][suffix] = member
    return iter(found)
