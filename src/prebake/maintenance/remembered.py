"""The encoders that made a snapshot, put together again from what it records and the models that are at hand."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from prebake import encoders
from prebake.encoders.base import Encoder, Environment, PreparedEncoder
from prebake.encoders.calls import renamed
from prebake.encoders.files.matching import kinds_in, labels_in, names_files
from prebake.encoders.files.opening import file_named
from prebake.encoders.models.finding import Location, in_hub_cache
from prebake.encoders.models.variants import variants_among
from prebake.encoders.pipelines.choosing import family_of
from prebake.encoders.pipelines.components import Components
from prebake.encoders.pipelines.families import FAMILIES
from prebake.encoders.pipelines.outside import installed_families
from prebake.errors import InputError, PrebakeError
from prebake.store.format.schema import EncoderRecord, reference_number
from prebake.store.format.snapshot import Snapshot
from prebake.store.memo import Hints

_Maker = Callable[[], list[Any]]  # of some encoders

_OF_MODELS = ("latents", "text", "features", "condition", "image_embeds")


class ModelChanged(InputError):
    """The place that a model was loaded from now holds another."""


class NotAtHand(InputError):
    """The remedy names `verify`'s flag. Another command gives its own after `cause`."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause


class Remembered:
    def __init__(
        self, snapshot: Snapshot, environment: Environment, given: Sequence[str], *, only_given: bool = False
    ) -> None:
        """`given` are models that the user named, which are tried for every encoder."""
        self._environment = environment
        self._files = {file: kinds_in(file) for file in map(file_named, given) if file}
        # A name from the hub is kept, since only what has been asked for is in its folder.
        self._names = {Location(name).settings(): name for name in given if not file_named(name)}
        self._origins = snapshot.notes.origins
        hints = Hints(snapshot.storage)
        origins = {} if only_given else snapshot.notes.origins
        self._homes = {name: home for name, origin in origins.items() if (home := _home(name, origin, hints))}
        around = [folder for place in (*self._homes.values(), *self._names) for folder in (place, place.parent)]
        self._pipelines = [folder for folder in dict.fromkeys(around) if any(folder.glob("*model_index.json"))]

    def encoder(self, record: EncoderRecord, fits: Callable[[PreparedEncoder], bool]) -> PreparedEncoder:
        """One with the very fingerprint of `record`. Raises InputError with the reason why there is none.

        One that `fits` is preferred, since a fingerprint does not tell by which family's rule references are sized.
        """
        if record.inputs == ["control"]:
            raise InputError("a cache does not record where its control pictures are")
        if record.kind == "pixels":
            pixels = encoders.Pixels(name=record.name, input=record.inputs[0])
            return _as_recorded(pixels, record)._prepare(self._environment)
        return self.find(record, fits)[1]

    def find(
        self, record: EncoderRecord, fits: Callable[[PreparedEncoder], bool] = lambda _: True
    ) -> tuple[Encoder, PreparedEncoder]:
        """`encoder`, for one with a model, and what that was prepared from."""
        if record.kind in ("function", "module"):
            raise InputError(f"a cache holds no code. Every build checks a {record.kind}")
        if record.kind not in _OF_MODELS:
            raise InputError(f"this prebake cannot put together an encoder of the kind {record.kind}")
        origin = self._origins.get(record.name, "")
        in_files = names_files(origin)
        # The home of single files is their configs', and any weights there are beside the point.
        home = None if in_files else self._homes.get(record.name)
        # Likewise a repository that the user names, whose weights would be a long download.
        places = [place for place, name in self._names.items() if not in_files or Location(name).folder]
        if home is None and not in_files:  # release 1 noted only where the VAE was
            places += [folder for folder in self._pipelines if folder not in places]
        has_one_home = len(labels_in(origin)) == 1  # or some of its models were never there
        at_home: list[dict[str, Any]] = []  # the identities of what its home gives now
        unfit = None
        for place, makers in self._searches(record, [home, *places] if home else places):
            for encoder, prepared in self._candidates(record, makers):
                if prepared.fingerprint == record.fingerprint:
                    if not prepared.references or fits(prepared):
                        return encoder, prepared
                    unfit = encoder, prepared
                if home and place == home and has_one_home:
                    at_home.append(prepared.identity)
        if unfit:
            return unfit
        for part in ("weights", "config", "tokenizer"):
            if at_home and all(identity.get(part) != record.identity.get(part) for identity in at_home):
                raise ModelChanged(f"the entries were not made with the {part} that {home} has now")
        if at_home:
            raise InputError("it was built with options that the cache does not record")
        if in_files:
            raise self._lacking_files(origin)
        raise NotAtHand("its model is not at hand", "Name it with --model")

    def _lacking_files(self, origin: str) -> InputError:
        cause = f"it was made from {origin}"
        if self._files and self._pipelines:
            return InputError(f"{cause}, and the files and configs at hand do not give the same encoder")
        configs = "" if self._pipelines else ", and also the repository or folder of the configs"
        return NotAtHand(cause, f"Name each file with --model{configs}")

    def _searches(self, record: EncoderRecord, places: list[Path]) -> Iterator[tuple[Path | None, Iterator[_Maker]]]:
        """Where to look, with None for the user's files, and what to try there."""
        for family in _families(record):
            yield None, self._makers_with_files(record, family)
            for place in places:
                yield place, self._makers(record, place, family)

    def _candidates(self, record: EncoderRecord, makers: Iterable[_Maker]) -> Iterator[tuple[Encoder, PreparedEncoder]]:
        for make in makers:
            with suppress(PrebakeError, LookupError, TypeError):  # not that kind of model, or a stranger's record
                for encoder in make():
                    if record.kind == "latents" and encoder.name == "latents":
                        encoder = renamed(encoder, record.name, record.inputs[0])
                    if encoder.name == record.name:
                        prepared = _as_recorded(encoder, record)._prepare(self._environment)
                        yield encoder, prepared.behaving(record.identity.get("behaviour", 0))

    def _makers(self, record: EncoderRecord, place: Path, family: str | None) -> Iterator[_Maker]:
        """For each variant of the weights there, since a cache does not record which it was."""
        names = (file.name for pattern in ("*", "*/*") for file in place.glob(pattern))
        for variant in (None, *variants_among(names)):
            model = Location(self._names.get(place, place), variant=variant)
            if family is None:  # a family changes nothing about a lone model
                yield partial(_alone, record, model)
            for folder in self._pipelines:
                of_pipeline = partial(_of_pipeline, record, self._names.get(folder, folder), family=family)
                if record.kind in ("latents", "condition") and place != folder:
                    yield partial(of_pipeline, vae=model, text=False)
                elif record.kind in ("latents", "condition"):
                    yield partial(of_pipeline, variant=variant, text=False)
                elif folder in (place, place.parent) and record.kind != "features":
                    yield partial(of_pipeline, variant=variant)
                    yield partial(of_pipeline, variant=variant, **_lengths(record))

    def _makers_with_files(self, record: EncoderRecord, family: str | None) -> Iterator[_Maker]:
        text = [file for file, kinds in self._files.items() if "text" in kinds]
        only_files = all(map(names_files, labels_in(self._origins.get(record.name, ""))))
        for folder in self._pipelines:
            pipeline = self._names.get(folder, folder)
            if record.kind in ("latents", "condition", "image_embeds"):
                for vae in (file for file, kinds in self._files.items() if "vae" in kinds):
                    yield partial(_of_files, record, pipeline, family=family, vae=vae)
                    if text:  # among which may be an image encoder
                        yield partial(_of_files, record, pipeline, family=family, vae=vae, text=text)
            elif record.kind == "text" and text:
                for make in (_of_files,) if only_files else (_of_files, _of_pipeline):
                    yield partial(make, record, pipeline, family=family, text=text)
                    yield partial(make, record, pipeline, family=family, text=text, **_lengths(record))


def _as_recorded(encoder: Encoder, record: EncoderRecord) -> Encoder:
    """For as many references as it read."""
    count = sum(reference_number(name) is not None for name in record.inputs)
    return encoder._for_references(count)[0] if count else encoder


def _families(record: EncoderRecord) -> Iterator[str | None]:
    """None for a pipeline's own. An edit model, or a family from outside, may have been named in its place."""
    yield None
    if any(reference_number(name) is not None for name in record.inputs):
        yield from (family.name for family in FAMILIES if family.based_on)
    yield from (family.name for family in installed_families())


def _home(name: str, origin: str, hints: Hints) -> Path | None:
    if (folder := hints.place(name)) and folder.is_dir():
        return folder
    return in_hub_cache(origin)


def _common_options(record: EncoderRecord) -> dict[str, Any]:
    """The options that an encoder takes alike, whether it is alone or a pipeline's."""
    options = {key: record.identity[key] for key in ("dtype", "precision")}
    options |= {key: record.identity[key] for key in ("quantize", "codec") if key in record.identity}
    if "tiling" in record.identity:
        options["tiling"] = record.identity["tiling"]["tiled"]
        options["posterior"] = "mean" if record.identity["posterior"] == "mean" else "moments"
    return options


def _lengths(record: EncoderRecord) -> dict[str, Any]:
    return {key: record.identity[key] for key in ("max_length", "clip_skip") if key in record.identity}


def _alone(record: EncoderRecord, model: Location) -> list[Encoder]:
    identity, options = record.identity, _common_options(record)
    if record.kind == "features":
        options |= {key: identity[key] for key in ("size", "layer", "mean", "std")}
        options["tokens"] = identity.get("tokens", True)
        return [encoders.Features(model, name=record.name, input=record.inputs[0], **options)]
    if record.kind == "text" and "family" not in identity:
        options |= {"max_length": identity["max_length"], "clip_skip": identity.get("clip_skip")}
        return [encoders.Text(model, name=record.name, **options)]
    return [encoders.Latents(model, **options)] if record.kind == "latents" else []


def _of_files(record: EncoderRecord, config: Path | str, family: str | None, **options: Any) -> list[Encoder]:
    family = family or family_of(Components(config), None).name
    return encoders.from_files(family, config=config, **_common_options(record), **options)


def _of_pipeline(record: EncoderRecord, pipeline: Path | str, **options: Any) -> list[Encoder]:
    return encoders.from_pipeline(pipeline, **_common_options(record), **options)
