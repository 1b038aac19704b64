"""The source's pictures and the VAE, where they are at hand."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prebake._devices import resolve_device
from prebake.encoders.files.matching import Place, as_file, names_files, parts_of_files
from prebake.encoders.latents import vae_of
from prebake.encoders.models.finding import Location, in_hub_cache, read_json
from prebake.encoders.models.loading import Model
from prebake.encoders.vaes import VaeRule, inspect_vae, load_vae
from prebake.errors import InputError, PrebakeError, gist, printable
from prebake.media.animations import decode_animation
from prebake.media.clips import Clip
from prebake.media.colour import parse_colour
from prebake.media.images import decode_picture
from prebake.media.limits import Unusable
from prebake.media.records import content_digest, record_keys
from prebake.media.sizing import Placement
from prebake.media.video import Video, as_video, decode_clip, probe
from prebake.sources.base import Scan, all_items
from prebake.sources.detect import detect_source
from prebake.sources.walk import file_at
from prebake.store.format.schema import EncoderRecord
from prebake.store.format.snapshot import Snapshot
from prebake.store.memo import Hints

_log = logging.getLogger("prebake")
_DECODING_SECONDS = 60.0


class Originals:
    def __init__(self, snapshot: Snapshot, hints: Hints, source: str | None) -> None:
        self._snapshot, self._hints, self._inputs = snapshot, hints, None
        if source is not None:
            items = all_items(detect_source(source), Scan(cache=snapshot.storage.root))
            self._inputs = {item.id: item.inputs.get("image") for item in items}

    def crop(self, row: Mapping[str, Any]) -> torch.Tensor | None:
        """The row's first variant as (3, F, H, W), if its file is still what was encoded."""
        bucket, rate = self._snapshot.content.buckets[row["bucket"]], row.get("meta:clip_fps")
        if not bucket.size:
            return None
        name = row["id"].rpartition("#")[0] if rate and "#" in row["id"][-8:] else row["id"]
        path = None if self._inputs is not None else self._known_file(name)
        source = file_at(path) if path else (self._inputs or {}).get(name)
        with suppress(OSError, Unusable):
            if source is None or content_digest(content := source.load()) != row.get("digest:image"):
                return None
            top, left = row["crop_top_left"][:2]
            resized = row["resized_size"][1], row["resized_size"][0]
            clip = self._clip(row["meta:clip_start"], bucket.frames or 1, rate) if rate else None
            placements = [Placement(resized, (bucket.size[1], bucket.size[0]), left, top, False, clip)]
            background = parse_colour(self._snapshot.content.recipe.get("background", "white"))
            if isinstance(content := as_video(content) or content, Video):
                frames = decode_clip(content, placements, background, probe(content).traits)[0]
            elif clip and isinstance(content, bytes):
                frames = decode_animation(content, placements, background, None)[0]
            else:
                frames = decode_picture(content, placements, background)[0][None]
            return torch.from_numpy(np.array(frames)).movedim(-1, 0)
        return None

    def _clip(self, start: float, frames: int, rate: float) -> Clip:
        """A row does not record its lead, but at a video's own rate that is always half a frame."""
        is_own_rate = not (self._snapshot.content.recipe.get("clips") or {}).get("fps")
        return Clip(round(start * rate), frames, rate, 0.5 / rate if is_own_rate else 0.002)

    def _known_file(self, name: str) -> Path | None:
        """Release 1 noted its records under the stamps themselves."""
        return self._hints.known_file("", name, record_keys) or self._hints.known_file("", name)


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
    file = as_file(place)
    if file is None:
        return vae_of(place)
    if config is None:
        raise InputError(
            f"{file} holds weights alone, and the config that the build used is not at hand. "
            "Run the build again on this machine, or give --vae the same VAE as a diffusers folder."
        )
    wanted = Place(Location(config.parent), str(read_json(config).get("_class_name")))
    return parts_of_files([file], {"vae": wanted})["vae"]
