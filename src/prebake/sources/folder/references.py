"""Reference pictures in folders: a.png, a_0.png and a_1.png are all those of the picture a, in that order."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from prebake.errors import InputError, NotFoundError, counted
from prebake.sources.base import as_list
from prebake.sources.fields import MEDIA, names_a_picture
from prebake.sources.folder.companions import NUMBERED_STEM
from prebake.sources.folder.listing import Listing
from prebake.sources.inputs import Input
from prebake.sources.paths import Place, full_name, inside, place_at
from prebake.sources.walk import Tree, as_input, file_at, shared_folder
from prebake.store.format.schema import reference_name

_USUAL_FOLDERS = ("references", "reference", "refs", "ref", "control", "controls", "source", "input", "before")
_SURE_FOLDERS = "^(references?|refs?|before)/"


class _File(NamedTuple):
    stem: str
    name: str
    source: Input


Matches: TypeAlias = dict[str, list[tuple[int, _File]]]  # by the picture's stem: its files in order, with their numbers


def reference_places(given: Any) -> list[Place]:
    """A folder's `references`."""
    places = [place_at("references", name) for name in as_list(given)]
    for place in places:
        if not place.exists():
            raise NotFoundError(f"The references, {place}, do not exist. Check the path.")
        if not place.is_dir() and not names_a_picture(place.name):
            raise InputError(f"{place} is neither a folder of references nor a picture. For a table, see --captions.")
    return places


def _match(stems: Iterable[str], files: Iterable[_File]) -> tuple[Matches, list[str]]:
    """By relative stem, with or without the folder that all the pictures share. Also gives the names of the rest."""
    stems = list(stems)
    shared = shared_folder(stems)
    owners = {stem.removeprefix(shared): stem for stem in stems} | {stem: stem for stem in stems}
    matches: Matches = defaultdict(list)
    strays = []
    for file in files:
        if file.stem in owners:
            matches[owners[file.stem]].append((-1, file))
        elif (found := NUMBERED_STEM.fullmatch(file.stem)) and found[1] in owners:
            matches[owners[found[1]]].append((int(found[2]), file))
        else:
            strays.append(file.name)
    return {stem: sorted(own, key=lambda pair: (pair[0], pair[1].name)) for stem, own in matches.items()}, strays


def take_numbered(listing: Listing) -> Matches:
    """For references that lie among their pictures, where a_0.png is no picture of its own if there is an a.png."""
    stems = set(listing.stems.values())
    files = []
    for id, stem in list(listing.stems.items()):
        if (found := NUMBERED_STEM.fullmatch(stem)) and found[1] in stems:
            files.append(_File(stem, id, listing.take(id)))
    return _match(listing.stems.values(), files)[0]


def take_usual_folder(listing: Listing) -> Matches:
    """Those of a first-level folder with a usual name, if most of its files are some picture's."""
    for name in _USUAL_FOLDERS:
        ids = {id for id in listing.stems if id.lower().startswith(f"{name}/")}
        if not ids:
            continue
        files = [
            _File(listing.stems[id].partition("/")[2], id, listing.items[id].inputs["image"]) for id in sorted(ids)
        ]
        matches, strays = _match((stem for id, stem in listing.stems.items() if id not in ids), files)
        if 2 * len(strays) < len(files):
            for id in ids:
                listing.take(id)
            listing.scan.note(f"{counted(len(files), 'reference')} in {name}/")
            listing.scan.warn_all(strays, "ignored: a reference without a picture of its own")
            return matches
    return {}


def warn_of_usual_folder(listing: Listing) -> None:
    """For a model that can do without references, and so takes no folder of them unasked."""
    if listing.mentions(_SURE_FOLDERS) and (id := next(filter(re.compile(_SURE_FOLDERS).match, listing.items), None)):
        listing.scan.warn(f"{id.partition('/')[0]}/", "its pictures are rows, and not references (see --references)")


def found_at(listing: Listing, place: Place) -> Matches:
    """One file is a reference of every picture, and no picture itself."""
    if not place.is_dir():
        if (id := inside(listing.root, full_name(place))) in listing.stems:
            listing.take(id)
        return {stem: [(-1, _File(stem, place.name, file_at(place)))] for stem in listing.stems.values()}
    files, strays = [], []
    for stem, extension, relative, file in Tree(place, listing.scan):
        if extension in MEDIA:
            files.append(_File(stem, relative, as_input(file, extension)))
        else:
            strays.append(relative)
    matches, unmatched = _match(listing.stems.values(), files)
    listing.scan.warn_all(strays + unmatched, "ignored: in the references folder, but no picture has its stem")
    return matches


def is_root(listing: Listing, place: Place) -> bool:
    return os.path.normcase(full_name(place)) == os.path.normcase(full_name(listing.root))


def attach(listing: Listing, found: Sequence[tuple[Place, Matches]]) -> None:
    """Each place's references follow those of the place before."""
    for place, matches in found:
        if listing.stems and not matches:
            raise InputError(
                f"{place}: no reference matches a picture. Those of a/b.jpg would be a/b.png, or a/b_0.png and "
                "a/b_1.png, in that folder."
            )
    usual = {place: _usual_numbers(matches) for place, matches in found}
    for id, stem in listing.stems.items():
        if reference_name(0) not in listing.items[id].inputs:  # or else a table has named them
            _attach_to(listing, id, {place: matches.get(stem, []) for place, matches in found}, usual)
            for _, matches in found:
                _warn_if_ambiguous(listing, id, matches)


def _usual_numbers(matches: Matches) -> set[int]:
    """People count from 0 or from 1, and some by tens."""
    return {number for files in matches.values() for number, _ in files if number >= 0}


def _warn_if_ambiguous(listing: Listing, id: str, matches: Matches) -> None:
    """cat_1.png is the picture cat_1's, though it could be the second of cat's."""
    found = NUMBERED_STEM.fullmatch(listing.stems[id])
    own = matches.get(listing.stems[id], [])
    if found and own and own[0][0] < 0 and any(number >= 0 for number, _ in matches.get(found[1], [])):
        listing.scan.warn(
            id, f"its reference {own[0][1].name} could also be one of {found[1]}'s. Rename one of the two"
        )


def _attach_to(
    listing: Listing, id: str, by_place: Mapping[Place, list[tuple[int, _File]]], usual: Mapping[Place, set[int]]
) -> None:
    sources: list[Input] = []
    lacking: list[str] = []
    for place, files in by_place.items():
        is_folder = not names_a_picture(place.name)
        name = os.path.basename(full_name(place)) + ("/" if is_folder else "")
        if not files:
            lacking.append(name)
        elif lacking:
            listing.reject(id, f"it has no reference in {lacking[0]}, so the one in {name} would take that place")
        numbers = [number for number, _ in files]
        if len(set(numbers)) < len(numbers):
            twins = [file.name for number, file in files if numbers.count(number) > 1]
            listing.reject(id, f"its reference could be {twins[0]} or {twins[1]}. Remove one, or number them")
        elif numbers and (gaps := _gaps(numbers, usual[place])):
            listing.reject(id, f"it has no reference _{min(gaps)} in {name}, so a later one would take that place")
        sources += (file.source for _, file in files)
    if lacking:
        listing.scan.warn(id, f"it has no reference in {lacking[0]}")
    listing.items[id].inputs.update({reference_name(number): source for number, source in enumerate(sources)})


def _gaps(ascending: Sequence[int], usual: set[int]) -> set[int]:
    """The numbers that other pictures have below this one's last. A file with no number stands for the first."""
    lacking = {number for number in usual if number < ascending[-1]}.difference(ascending)
    return lacking - {min(usual)} if lacking and ascending[0] < 0 else lacking


def from_controls(listing: Listing) -> None:
    """For a model that cannot do without references, where a picture has a control and none."""
    for item in listing.items.values():
        if "control" in item.inputs and reference_name(0) not in item.inputs:
            item.inputs[reference_name(0)] = item.inputs.pop("control")
