"""An update's encoders: those that the user gives, those whose models are here, and those that are only kept."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from prebake.encoders.base import CPU, Encoder, Environment
from prebake.encoders.calls import WITH_MODELS, asked_for, declared, encoder_for, hub_names, with_codec
from prebake.encoders.files.matching import labels_in
from prebake.encoders.kept import Kept, Stored
from prebake.encoders.models.finding import in_hub_cache
from prebake.encoders.simple import SUPPLIED, IfPresent
from prebake.errors import InputError, PrebakeError, gist, listed, one_of, printable
from prebake.maintenance.remembered import NotAtHand, Remembered
from prebake.store.format.codecs import CODECS
from prebake.store.format.request import Asked, Needs, Request, paths_in
from prebake.store.format.schema import EncoderRecord, is_reference
from prebake.store.format.snapshot import Snapshot, read_snapshot, snapshot_ids
from prebake.store.memo import Hints, Memo

_log = logging.getLogger("prebake")
_FLAGS = {"latents": "--model or --vae", "text": "--model or --text", "features": "--features"}
_WITH_CODECS = ("latents", "text", "features", "module")
_TOKEN_ROLES = ("text", "text_pooled", "features", "features_pooled")


class LastEncoders:
    def __init__(self, snapshot: Snapshot, request: Request, *, has_source: bool, writes: bool) -> None:
        """`writes` says whether the cache's memo may be added to."""
        self._snapshot = snapshot
        self._has_source = has_source
        self._writes = writes
        self._asked = {asked.name: asked for asked in request.encoders}
        self._reference_count = sum(map(is_reference, request.inputs))
        hints = Hints(snapshot.storage)
        self._stored = {
            record.name: Stored(
                record=record,
                columns=[column for column in snapshot.content.columns if column.encoder == record.name],
                needs=request.needs.get(record.name, Needs()),
                origin=snapshot.notes.origins.get(record.name, ""),
                folder=hints.place(record.name) if snapshot.storage.root else None,
            )
            for record in snapshot.content.encoders
        }

    def changed(self, given: Sequence[Encoder], drop: Collection[str], codec: Any) -> list[Encoder]:
        """In the last build's order, and then the new ones."""
        new = {encoder.name: encoder for encoder in given}
        self._check_drop(drop, new)
        gone = set(drop)
        if "latents" in new:  # a pipeline's conditions are made by its VAE
            gone |= {asked.name for asked in self._asked.values() if asked.part in ("condition", "image_embeds")}
        if self._has_source:  # which supplies them itself
            gone |= {name for name, stored in self._stored.items() if stored.record.kind == SUPPLIED}
        staying = {name: asked for name, asked in self._asked.items() if name not in gone and name not in new}

        codecs = self._codecs(codec, staying, new)
        self._asked |= {name: replace(asked, codec=codecs[name]) for name, asked in staying.items() if name in codecs}
        new |= {name: with_codec(encoder, codecs[name]) for name, encoder in new.items() if name in codecs}
        names = [name for name in self._asked | new if name in new or name in staying]
        return [new.get(name) or self._remembered(self._asked[name]) for name in names]

    def reads_pictures(self, encoder: Encoder) -> bool:
        """Of one that is new, whether it may."""
        asked = asked_for(encoder)
        if records := self._records_of(asked):
            return any(record.varies in ("picture", "both") for record in records)
        if asked.if_present:  # it may be left out
            return False
        return any(spec.framed or is_reference(spec.input) for spec in encoder._reads)

    def reads_prompts(self, encoder: Encoder) -> bool:
        """Of one that is new, whether it may."""
        if records := self._records_of(asked_for(encoder)):
            return any(record.prompt_keys for record in records)
        return any(not spec.framed for spec in encoder._reads)  # a column that it reads may be of text

    def _stored_of(self, asked: Asked) -> list[Stored]:
        return [self._stored[name] for name in asked.became]

    def _records_of(self, asked: Asked) -> list[EncoderRecord]:
        return [stored.record for stored in self._stored_of(asked)]

    def _check_drop(self, drop: Collection[str], given: Collection[str]) -> None:
        content = self._snapshot.content
        owners = {column.name: column.encoder for column in content.columns}
        for name in drop:
            if name in given:
                raise InputError(f"{name} is both given and dropped. Leave one out.")
            if name in self._stored and self._stored[name].record.kind == SUPPLIED and self._has_source:
                raise InputError(f"{name} is one of the source's own tensors. Drop it there, or give --source none.")
            if name not in self._asked:
                self._refuse_drop(name, owners)
        for name, stored in self._stored.items():
            if name in drop or name in given:
                continue
            for input in stored.record.inputs:
                if input not in ("mask", name) and owners.get(input) in drop:
                    raise InputError(f"{name} is made from {owners[input]}. Drop both, or neither.")

    def _refuse_drop(self, name: str, owners: Mapping[str, str]) -> None:
        storage, content = self._snapshot.storage, self._snapshot.content
        if name in owners and owners[name] in self._asked:
            raise InputError(f"{name} is stored in the entries of {owners[name]}. Drop that, or give it other options.")
        if name in owners:
            raise InputError(f"{name} is a reference's. To leave references out, give --references none.")
        if name in content.metadata or (name == "label" and content.classes):
            raise InputError(f"{name} comes from the source, and is no encoder's. Change the source, or its options.")
        # So that the same command can be run twice.
        with suppress(PrebakeError):
            for id in snapshot_ids(storage):
                if any(record.name == name for record in read_snapshot(storage, id).content.encoders):
                    return
        raise InputError(f"There is no column {name} to drop. The cache has {listed(list(self._stored), 20)}.")

    def _codecs(self, codec: Any, staying: Mapping[str, Asked], new: Mapping[str, Encoder]) -> dict[str, str]:
        """By encoder, from one codec for all text and features or from a dict."""
        if codec is None:
            return {}
        kinds = {name: self._stored[name].record.kind for name in staying if name in self._stored}
        able = [name for name, kind in kinds.items() if kind in _WITH_CODECS]
        able += [name for name, encoder in new.items() if hasattr(declared(encoder), "codec")]
        if not isinstance(codec, Mapping):
            chosen = [name for name in able if self._has_tokens(name, new.get(name))]
            if not chosen:
                raise InputError("The codec is for text and features, and this cache has neither.")
            return dict.fromkeys(chosen, one_of("codec", codec, CODECS))
        if unable := [str(name) for name in codec if name not in able]:
            raise InputError(
                f"{listed(unable)} cannot have a codec. Only models' columns can: {listed(able) or 'none'}."
            )
        return {name: one_of("codec", codec[name], CODECS) for name in codec}

    def _has_tokens(self, name: str, given: Encoder | None) -> bool:
        if given is None:
            return any(column.role in _TOKEN_ROLES for column in self._stored[name].columns)
        encoder = declared(given)
        return getattr(encoder, "role", "text") in _TOKEN_ROLES and not hasattr(encoder, "vae")

    def _remembered(self, asked: Asked) -> Encoder:
        if asked.call and asked.call.type not in WITH_MODELS:
            return _if_present(encoder_for(asked), asked)
        stored = self._stored_of(asked)
        can_run = self._has_source or all(record.inputs == ["caption"] for record in self._records_of(asked))
        live = None
        if stored and can_run and asked.call and "merged" not in stored[0].record.identity:
            with suppress(PrebakeError):  # if it turns out to be needed, the error comes then
                live = encoder_for(asked) if _is_here(asked, stored[0]) else None
            if live is None:
                _log.info("%s: its model, %s, is not here", asked.name, printable(stored[0].origin))
        return _if_present(Kept(asked, stored, self._reference_count, live), asked)

    def needed(self, name: str, why: str) -> Encoder:
        """The encoder itself, wherever it can be had from. Raises InputError with what the user must give."""
        asked = self._asked[name]
        stored = self._stored_of(asked)
        kind = stored[0].record.kind if stored else "latents"
        if kind in ("function", "module"):
            raise InputError(
                f"{name}: {why}, and a cache holds no code. Give the {kind.title()} again, with "
                f"prebake.update(cache, encoders=[...]), or leave it out (--drop {name})."
            )
        try:
            if asked.call is None:
                found = asked_for(self._search(stored))
                asked = replace(found, codec=asked.codec, if_present=asked.if_present)
            elif absent := [path for path in paths_in(asked.call) if not path.exists()]:
                raise InputError(f"{absent[0]} is not there")
            return _if_present(encoder_for(asked), asked)
        except PrebakeError as error:
            flags = _FLAGS.get(name.removeprefix("control_"), "encoders= in Python")
            origin = stored[0].origin if stored and stored[0].origin else "its model"
            cause = error.cause if isinstance(error, NotAtHand) else gist(error)
            raise InputError(
                f"{name}: {why}, and cannot load {origin}: {cause}. "
                f"Give the model ({flags}), or leave the column out (--drop {name})."
            ) from error

    def _search(self, stored: Sequence[Stored]) -> Encoder:
        """For a model that came loaded, or a build of release 1: what is at hand and has the very same fingerprint."""
        if not stored:
            raise InputError("the cache does not record it")
        origin = stored[0].origin
        on_hub = ["/".join(origin.split("/")[:2])] if "@" not in origin and in_hub_cache(origin) else []
        with _fingerprinting(self._snapshot, self._writes) as environment:
            encoder, _ = Remembered(self._snapshot, environment, on_hub).find(stored[0].record)
        if asked_for(encoder).call is None:
            raise InputError("the cache does not record its options")
        return encoder


def with_stored_options(snapshot: Snapshot, encoder: Encoder, *, writes: bool = False) -> Encoder:
    """For a column whose call is not remembered: this model as the entries were made with it, if they were."""
    call = asked_for(encoder).call
    record = next((record for record in snapshot.content.encoders if record.name == encoder.name), None)
    if call and record:
        models = [str(call.arguments[name]) for name in ("pipeline", "model", "vae") if call.arguments.get(name)]
        with _fingerprinting(snapshot, writes) as environment, suppress(PrebakeError):
            as_given = encoder._prepare(environment).behaving(record.identity.get("behaviour", 0))
            if as_given.fingerprint == record.fingerprint:
                return encoder
            found, _ = Remembered(snapshot, environment, models, only_given=True).find(record)
            return with_codec(found, record.identity.get("codec", "raw"))
    return encoder


@contextmanager
def _fingerprinting(snapshot: Snapshot, writes: bool) -> Iterator[Environment]:
    """If it `writes` what it learns to the cache's memo, the build need not read the same weights again."""
    memo = Memo.load(snapshot.storage, writes=writes)
    yield Environment(CPU, memo)
    memo.flush()


def _if_present(encoder: Encoder, asked: Asked) -> Encoder:
    return IfPresent(encoder, asked.if_present) if asked.if_present else encoder


def _is_here(asked: Asked, stored: Stored) -> bool:
    """Whether it can be had without downloading weights."""
    assert asked.call is not None
    if not all(path.exists() for path in paths_in(asked.call)):
        return False
    if stored.folder or not hub_names(asked.call):
        return True
    return all(map(_is_downloaded, labels_in(stored.origin)))


def _is_downloaded(label: str) -> bool:
    folder = in_hub_cache(label)
    return folder is not None and any(file.suffix in (".safetensors", ".bin") for file in folder.rglob("*"))
