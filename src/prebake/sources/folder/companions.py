"""Masks and control pictures that are kept beside the pictures."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from prebake.errors import InputError, counted
from prebake.media.images import picture_header
from prebake.media.masks import decode_alpha
from prebake.media.video import Video, as_video, probe
from prebake.sources.base import derived_stamp
from prebake.sources.fields import MEDIA
from prebake.sources.folder.listing import Listing
from prebake.sources.inputs import Home, Input, VideoFile
from prebake.sources.paths import Place
from prebake.sources.walk import Tree, as_input, shared_folder
from prebake.store.tensor import RawTensor

_SUFFIXES = {"mask": "-masklabel", "control": "-condlabel"}
_FOLDERS = {
    "mask": {"mask", "masks"},
    "control": {"control", "controls", "conditioning", "conditioning_images"},
}
NUMBERED_STEM = re.compile(r"(.+)_(\d{1,9})")
_BESIDE = ("", "images/", "image/", "imgs/", "img/", "targets/", "target/")


class _Candidate(NamedTuple):
    number: int
    name: str
    source: Input


@dataclass(slots=True)
class _FromPicture(Input):
    """A mask that is made from its own picture."""

    picture: Input
    kind: ClassVar[str]  # in its stamp

    @property
    def home(self) -> Home:
        return self.picture.home

    def stamped(self) -> bytes | None:
        return derived_stamp(self.picture.stamped(), self.kind)


@dataclass(slots=True)
class Alpha(_FromPicture):
    kind = "alpha"
    is_exact = True

    def load(self) -> RawTensor:
        return RawTensor.of(decode_alpha(self.picture.load()))


@dataclass(slots=True)
class Everything(_FromPicture):
    """It covers all of a picture or video."""

    kind = "everything"

    def load(self) -> RawTensor:
        content = self.picture.load()
        content = as_video(content) or content
        width, height = probe(content).size if isinstance(content, Video) else picture_header(content)[0]
        return RawTensor.of(np.ones((height, width), bool))


def attach_folder(listing: Listing, role: str, root: Place, numbered: bool = False) -> None:
    """By relative stem, with or without the folder that all the pictures share. With `numbered`, a_0.png is a's too."""
    owners = defaultdict(list)
    shared = shared_folder(listing.stems.values())
    for id, stem in listing.stems.items():
        for spelling in {stem, stem.removeprefix(shared)}:
            owners[spelling].append(listing.items[id])
    candidates = defaultdict(list)
    for stem, extension, relative, file in Tree(root, listing.scan):
        number = -1
        if stem not in owners:
            stem = stem.removesuffix(_SUFFIXES[role])
        if numbered and stem not in owners and (found := NUMBERED_STEM.fullmatch(stem)):
            stem = found[1]
            number = int(found[2])
        if extension in MEDIA and stem in owners:
            candidates[stem].append(_Candidate(number, relative, as_input(file, extension)))
        else:
            listing.scan.warn(relative, f"ignored: in the {role} folder, but no picture has its stem")
    for stem, rivals in candidates.items():
        unused = {rival.name for rival in rivals}
        for item in owners[stem]:
            chosen = _best(rivals, item.inputs["image"])
            item.inputs[role] = chosen.source
            unused.discard(chosen.name)
        listing.scan.warn_all(sorted(unused), f"ignored: a picture takes one {role}, and another has the same stem")
    if owners and not candidates:
        raise InputError(f"{root}: no {role} matches a picture. The {role} of a/b.jpg would be {root}/a/b.png.")


def _best(rivals: list[_Candidate], picture: Input) -> _Candidate:
    """The first, but a video for a video and a still for a still."""
    is_video = isinstance(picture, VideoFile)
    return min(rivals, key=lambda rival: (isinstance(rival.source, VideoFile) != is_video, rival.number, rival.name))


def detect(listing: Listing, role: str, attach: bool) -> None:
    """Take `-masklabel` files, and a `masks` folder whose stems are the pictures', out of the samples."""
    suffix, found = _SUFFIXES[role], {}
    if not listing.mentions(f"{suffix}|(^|/)({'|'.join(_FOLDERS[role])})/"):
        return
    for id, stem in listing.stems.items():
        if stem.endswith(suffix):
            found[id] = stem.removesuffix(suffix)
    if found:
        listing.scan.note(f"{counted(len(found), role)} in {suffix} files")
    found |= _in_folders(listing, role)
    inputs = {stem: (id, listing.take(id)) for id, stem in sorted(found.items(), reverse=True)}
    if not attach:
        listing.scan.warn_all(found, f"ignored: a {role} that was not asked for")
        return
    for id, stem in listing.stems.items():
        if stem in inputs:
            found.pop(inputs[stem][0], None)
            listing.items[id].inputs.setdefault(role, inputs[stem][1])
    listing.scan.warn_all(found, f"ignored: a {role} without a picture of its own")


def _in_folders(listing: Listing, role: str) -> dict[str, str]:
    roots = set()
    for folder in {id.rpartition("/")[0] for id in listing.stems}:
        parts = folder.split("/")
        roots |= {"/".join(parts[: at + 1]) for at, part in enumerate(parts) if part.lower() in _FOLDERS[role]}
    found: dict[str, str] = {}
    for root in sorted(roots):
        stems = set(listing.stems.values())
        parent = root[: root.rfind("/") + 1]
        tails = {id: stem[len(root) + 1 :] for id, stem in listing.stems.items() if id.startswith(f"{root}/")}
        hits, beside = max(
            (sum(parent + folder + tail in stems for tail in tails.values()), folder) for folder in _BESIDE
        )
        if hits * 2 > len(tails):
            found |= {id: parent + beside + tail for id, tail in tails.items()}
            listing.scan.note(f"{counted(len(tails), role)} in {root}/")
    return found
