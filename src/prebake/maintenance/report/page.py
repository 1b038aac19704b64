"""One self-contained page about a cache."""

from dataclasses import asdict
from pathlib import Path

from rich.filesize import decimal

from prebake.errors import InputError, StorageError
from prebake.maintenance.names import bucket_name, split_counts
from prebake.maintenance.report import panels
from prebake.maintenance.report.gallery import Gallery, choose_rows
from prebake.maintenance.report.marks import LIST_NAME, update_command
from prebake.maintenance.report.originals import Decoder, Originals
from prebake.maintenance.report.problems import find_problems
from prebake.maintenance.report.render import render_page
from prebake.maintenance.report.sizes import with_other_sizes
from prebake.store.format.snapshot import Snapshot, open_snapshot
from prebake.store.memo import Hints
from prebake.store.storage.base import PathLike
from prebake.store.storage.locate import storage_at

_MOST_CHOICES = 1000  # in the filter by bucket


def write_report(
    cache: PathLike, output: Path, count: int, source: str | None, vae: str | None, snapshot_id: str | None
) -> int:
    """Returns the page's size."""
    snapshot = open_snapshot(storage_at(cache), snapshot_id)
    _check_output(output, snapshot.storage.root)
    page = _page(snapshot, count, source, vae).encode()
    try:
        output.write_bytes(page)
    except OSError as error:
        raise StorageError(f"{output}: cannot be written ({error.strerror}).") from error
    return len(page)


def _check_output(output: Path, cache: Path | None) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"{output} cannot be written: give a file's name, in a folder that exists.")
    if cache and output.resolve().is_relative_to(cache.resolve()) and output.suffix not in (".html", ".htm"):
        raise InputError(f"{output} could be one of the cache's own files. Give a name that ends in .html.")


def _page(snapshot: Snapshot, count: int, source: str | None, vae: str | None) -> str:
    content = snapshot.content
    hints = Hints(snapshot.storage)
    problems = find_problems(snapshot)
    decoders = _decoders(snapshot, hints, vae)
    pictures = with_other_sizes(snapshot, choose_rows(snapshot, problems, count))
    gallery = Gallery(snapshot, pictures, Originals(snapshot, hints, source), decoders)
    cards = gallery.cards(problems)
    problems.add_damage(gallery.damage)
    disk = panels.disk_usage(snapshot)
    return render_page(
        title=(snapshot.storage.root or Path(snapshot.storage.label)).name,
        about=_about(snapshot),
        figures=_figures(snapshot, stored=sum(usage.stored for usage in disk)),
        problems=panels.problem_groups(problems),
        buckets=panels.largest_buckets(content),
        bucket_count=len(content.buckets),
        disk=disk,
        statistics=[panels.statistics(name, samples) for name, samples in gallery.samples.items()],
        bucket_names=[bucket_name(asdict(bucket)) for bucket in content.buckets[:_MOST_CHOICES]],
        splits=[name for name, rows in content.split_sizes().items() if rows],
        has_masks=any(column.role == "mask" for column in content.columns),
        rows=len(snapshot.rows),
        shown=sum(map(len, pictures)),
        cards=cards,
        prompts=content.prompts,
        list_name=LIST_NAME,
        update_command=update_command(snapshot.storage),
    )


def _decoders(snapshot: Snapshot, hints: Hints, vae: str | None) -> dict[str, Decoder]:
    """By the encoder's name."""
    decoders = {}
    by_weights: dict[str, Decoder | None] = {}  # controls and references have their picture's VAE
    for record in snapshot.content.encoders:
        if record.kind == "latents":
            if (weights := str(record.identity.get("weights"))) not in by_weights:
                by_weights[weights] = Decoder.find(record, snapshot.notes.origins.get(record.name, ""), hints, vae)
            if decoder := by_weights[weights]:
                decoders[record.name] = decoder
    return decoders


def _about(snapshot: Snapshot) -> list[str]:
    minute = snapshot.committed[:16].replace("T", " ")
    models = dict.fromkeys(snapshot.notes.origins.values())
    return [f"snapshot {snapshot.id[:12]}", f"{minute} UTC", *models]


def _figures(snapshot: Snapshot, stored: int) -> list[tuple[str, str]]:
    """The header's numbers, each with its label."""
    content = snapshot.content
    splits = split_counts(content.split_sizes())
    captions = content.drawn_captions if content.captioned else 0
    figures = [(f"{len(snapshot.rows):,}", f"rows: {splits}"), (f"{captions:,}", "captions")]
    if len(content.flips) > 1:
        figures.append((f"{len(content.flips)}", "variants of each picture"))
    if content.classes:
        figures.append((f"{len(content.classes):,}", "classes"))
    figures.append((decimal(stored), "of tensors"))
    return figures
