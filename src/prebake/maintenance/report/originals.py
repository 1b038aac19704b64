"""The source's pictures and the VAE, where they are at hand."""

import logging
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prebake._devices import resolve_device
from prebake.encoders.files.matching import Place, names_files, parts_of_files
from prebake.encoders.files.opening import file_named
from prebake.encoders.latents import vae_of
from prebake.encoders.models.finding import Location, in_hub_cache, read_json
from prebake.encoders.models.loading import Model
from prebake.encoders.vaes import VaeRule, inspect_vae, load_vae
from prebake.errors import InputError, PrebakeError, gist, printable
from prebake.maintenance.report.sizes import without_size
from prebake.maintenance.rescan import rescan
from prebake.media import limits
from prebake.media.animations import decode_animation
from prebake.media.clips import Clip
from prebake.media.colour import Colour, parse_colour
from prebake.media.images import decode_picture
from prebake.media.limits import Unusable
from prebake.media.records import content_digest, record_keys
from prebake.media.sizing import Placement
from prebake.media.video import Video, as_video, decode_clip, probe
from prebake.sources.base import Scan
from prebake.sources.inputs import Input
from prebake.sources.walk import file_at
from prebake.store.format.schema import EncoderRecord
from prebake.store.format.snapshot import Snapshot
from prebake.store.memo import Hints

_log = logging.getLogger("prebake")
_DECODING_SECONDS = 60.0


class Originals:
    def __init__(self, snapshot: Snapshot, hints: Hints, source: str | None) -> None:
        self._snapshot = snapshot
        self._hints = hints
        self._given = None if source is None else self._inputs_of(source)

    def _inputs_of(self, source: str | Path) -> dict[str, dict[str, Input]]:
        batches = rescan(self._snapshot, source, Scan(cache=self._snapshot.storage.root))
        return {item.id: item.inputs for batch in batches for item in batch.items()}

    @cached_property
    def _remembered(self) -> dict[str, dict[str, Input]]:
        """The source, where the build found it. An id does not tell where a row's references are."""
        with suppress(PrebakeError, OSError):
            if folder := self._hints.place(""):
                return self._inputs_of(folder)
        return {}

    def _name(self, row: Mapping[str, Any]) -> str:
        name = without_size(row["id"], self._snapshot.content)
        return name.rpartition("#")[0] if row.get("meta:clip_fps") and "#" in name[-8:] else name

    @property
    def _background(self) -> Colour:
        return parse_colour(self._snapshot.content.recipe.get("background", "white"))

    def reference(self, row: Mapping[str, Any], input: str) -> torch.Tensor | None:
        """(3, H, W), as the row's first variant has it, if its file is still what was encoded."""
        name = self._name(row)
        source = None
        if self._given is not None:
            source = self._given.get(name, {}).get(input)
        elif self._known_file(name):
            found = self._remembered.get(name, {}).get(input)
            source = found if found and self._hints.knows(found.stamped(), record_keys) else None
        with suppress(OSError, Unusable, KeyError):
            if source and content_digest(content := source.load()) == row[f"digest:{input}"]:
                across, down, width, height, left, top = row[f"placement:{input}"]
                if not isinstance(content, Video) and 0 < across * down <= limits.PICTURE_PIXELS:
                    placement = Placement((across, down), (width, height), left, top, False)
                    pixels = decode_picture(content, [placement], self._background)[0]
                    return torch.from_numpy(np.array(pixels)).movedim(-1, 0)
        return None

    def crop(self, row: Mapping[str, Any]) -> torch.Tensor | None:
        """The row's first variant as (3, F, H, W), if its file is still what was encoded."""
        bucket = self._snapshot.content.buckets[row["bucket"]]
        rate = row.get("meta:clip_fps")
        if not bucket.size:
            return None
        name = self._name(row)
        path = None if self._given is not None else self._known_file(name)
        source = file_at(path) if path else (self._given or {}).get(name, {}).get("image")
        with suppress(OSError, Unusable):
            if source is None or content_digest(content := source.load()) != row.get("digest:image"):
                return None
            top, left = row["crop_top_left"][:2]
            resized = row["resized_size"][1], row["resized_size"][0]
            clip = self._clip(row["meta:clip_start"], bucket.frames or 1, rate) if rate else None
            placements = [Placement(resized, (bucket.size[1], bucket.size[0]), left, top, False, clip)]
            if isinstance(content := as_video(content) or content, Video):
                frames = decode_clip(content, placements, self._background, probe(content).traits)[0]
            elif clip and isinstance(content, bytes):
                frames = decode_animation(content, placements, self._background, None)[0]
            else:
                frames = decode_picture(content, placements, self._background)[0][None]
            return torch.from_numpy(np.array(frames)).movedim(-1, 0)
        return None

    def _clip(self, start: float, frames: int, rate: float) -> Clip:
        """A row does not record its lead, but at a video's own rate that is always half a frame."""
        is_own_rate = not (self._snapshot.content.recipe.get("clips") or {}).get("fps")
        return Clip(round(start * rate), frames, rate, 0.5 / rate if is_own_rate else 0.002)

    def _known_file(self, name: str) -> Path | None:
        """Release 1 noted its records under the stamps themselves."""
        names = dict.fromkeys([name, re.sub(r" \(\d+\)$", "", name)])  # a picture's second row has a number
        found = (self._hints.known_file("", own, record_keys) or self._hints.known_file("", own) for own in names)
        return next(filter(None, found), None)


class Decoder:
    """A VAE that is proven to be the one that made a column. It stops after a minute's work."""

    def __init__(self, vae: Any, rule: VaeRule) -> None:
        self._device = resolve_device("auto")
        self._vae = vae.to(self._device).eval()
        self._video = bool(rule.time or rule.frame_axis)
        self._unit_pixels = rule.unit_pixels
        self._spent = 0.0

    @classmethod
    def find(cls, record: EncoderRecord, origin: str, hints: Hints, given: str | None) -> "Decoder | None":
        config = hints.known_file(record.name, "config.json")
        if not given and names_files(origin):
            _log.info("To see %s decoded, give the file %s as --vae.", printable(record.name), printable(origin))
            return None
        place = given or (config.parent if config else in_hub_cache(origin))
        if place is None:
            return None
        try:
            vae = Model(_vae_at(place, config), load_vae).take()
            facts = inspect_vae(vae)
            if facts["identity"]["weights"] != record.identity.get("weights"):
                raise InputError(f"{place} is not the VAE that made {record.name}: their weights differ.")
        except PrebakeError:
            if given:
                raise
            return None
        return cls(vae, VaeRule(**facts["rule"]))

    def decode(self, raw: torch.Tensor) -> torch.Tensor | None:
        """(3, H, W) from 0 to 1, from one frame's latents."""
        if self._spent > _DECODING_SECONDS:
            return None
        start = time.monotonic()
        batch = raw[None, :, None] if self._video else raw[None]
        try:
            with torch.no_grad():
                pixels = self._vae.decode(batch.float().to(self._device))[0]
        except Exception as error:  # a report without decoded pictures is still worth having
            _log.warning("The VAE failed to decode (%s), so principal components are shown.", gist(error))
            self._spent = float("inf")
            return None
        self._spent += time.monotonic() - start
        picture: torch.Tensor = (pixels[0, :, 0] if self._video else pixels[0]).cpu()
        return picture if self._unit_pixels else picture / 2 + 0.5


def _vae_at(place: str | Path, config: Path | None) -> Any:
    """`config` is the one that the build used, if it is still there."""
    file = file_named(place)
    if file is None:
        return vae_of(place)
    if config is None:
        raise InputError(
            f"{file} holds weights alone, and the config that the build used is not at hand. "
            "Run the build again on this machine, or give --vae the same VAE as a diffusers folder."
        )
    wanted = Place(Location(config.parent), str(read_json(config).get("_class_name")))
    return parts_of_files([file], {"vae": wanted})["vae"]
