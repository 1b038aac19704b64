"""One self-contained page about a cache."""

import base64
import hashlib
from dataclasses import asdict
from importlib import resources
from pathlib import Path

from rich.filesize import decimal

from prebake.errors import InputError, StorageError, counted
from prebake.maintenance.names import bucket_name
from prebake.maintenance.report import panels
from prebake.maintenance.report.gallery import Gallery, choose_rows
from prebake.maintenance.report.markup import Html, tag
from prebake.maintenance.report.originals import Decoder, Originals
from prebake.maintenance.report.problems import find_problems
from prebake.store.format.snapshot import Snapshot, open_snapshot
from prebake.store.memo import Hints
from prebake.store.storage.base import PathLike
from prebake.store.storage.locate import storage_at


def write_report(
    cache: PathLike, output: Path, count: int, source: str | None, vae: str | None, snapshot_id: str | None
) -> int:
    """Returns the page's size."""
    snapshot = open_snapshot(storage_at(cache), snapshot_id)
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"{output} cannot be written: give a file's name, in a folder that exists.")
    root = snapshot.storage.root
    if root and output.resolve().is_relative_to(root.resolve()) and output.suffix not in (".html", ".htm"):
        raise InputError(f"{output} could be one of the cache's own files. Give a name that ends in .html.")
    hints, problems = Hints(snapshot.storage), find_problems(snapshot)
    decoders = {
        record.name: decoder
        for record in snapshot.content.encoders
        if record.kind == "latents"
        and (decoder := Decoder.find(record, snapshot.notes.origins.get(record.name, ""), hints, vae))
    }
    gallery = Gallery(snapshot, choose_rows(snapshot, problems, count), Originals(snapshot, hints, source), decoders)
    cards, usage = gallery.cards(problems), panels.disk_usage(snapshot)
    problems.add_damage(gallery.damage)
    latents = [
        each.name for each in snapshot.content.columns if each.role == "latents" and each.name in gallery.samples
    ]
    summaries = [panels.buckets_panel(snapshot.content), panels.disk_panel(snapshot, usage)]
    summaries += [panels.statistics_panel(name, gallery.samples[name]) for name in latents]
    body = tag(
        "main",
        _header(snapshot, sum(stored for stored, _ in usage.values())),
        panels.problems_panel(problems),
        tag("div.panels", summaries),
        tag("section", _filters(snapshot, len(cards)), tag("div.cards", cards), id="rows"),
    )
    content = _document(f"{_title(snapshot)} · prebake", body).encode()
    try:
        output.write_bytes(content)
    except OSError as error:
        raise StorageError(f"{output}: cannot be written ({error.strerror}).") from error
    return len(content)


def _title(snapshot: Snapshot) -> str:
    return (snapshot.storage.root or Path(snapshot.storage.label)).name


def _header(snapshot: Snapshot, stored: int) -> Html:
    content = snapshot.content
    splits = ", ".join(f"{count:,} {name}" for name, count in content.split_sizes().items() if count)
    figures = [
        (f"{len(snapshot.rows):,}", f"rows: {splits}"),
        (f"{content.captions * content.captioned:,}", "captions"),
    ]
    figures += [(f"{len(content.flips)}", "variants of each picture")] * (len(content.flips) > 1)
    figures += [(f"{len(content.classes):,}", "classes")] * bool(content.classes) + [(decimal(stored), "of tensors")]
    about = [f"snapshot {snapshot.id[:12]}", f"{snapshot.committed[:16].replace('T', ' ')} UTC"]
    about += dict.fromkeys(snapshot.notes.origins.values())
    return tag(
        "header",
        tag("div", tag("p.brand", "prebake"), tag("h1", _title(snapshot)), tag("p.note", " · ".join(about))),
        tag("ul.figures", (tag("li", tag("b", figure), label) for figure, label in figures)),
    )


def _filters(snapshot: Snapshot, shown: int) -> Html:
    content, total = snapshot.content, len(snapshot.rows)
    buckets = [tag("option", bucket_name(asdict(each)), value=at) for at, each in enumerate(content.buckets[:1000])]
    splits = [tag("option", name, value=name) for name, count in content.split_sizes().items() if count]
    masked = any(column.role == "mask" for column in content.columns)
    return tag(
        "div.filters",
        tag("h2", "Rows"),
        tag("input", id="text", type="search", placeholder="Filter by name or caption", aria_label="Text"),
        tag("select", tag("option", "All buckets", value=""), buckets, id="bucket", aria_label="Bucket"),
        tag("select", tag("option", "All splits", value=""), splits, id="split", aria_label="Split"),
        tag("label", tag("input", id="flagged", type="checkbox"), "With problems"),
        tag("label", tag("input", id="masks", type="checkbox", checked=""), "Masks", hidden=None if masked else ""),
        tag(
            "span.note",
            tag("b", str(shown), id="count"),
            f" of {counted(total, 'row')}" if shown == total else f" of a sample of {shown:,} from {total:,} rows",
        ),
    )


def _document(title: str, body: Html) -> str:
    style, script = (resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The page can load nothing and run no other script, whatever a caption holds.
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">{tag("title", title)}'
        f"<style>{style}</style>{body}<script>{script}</script></html>\n"
    )
