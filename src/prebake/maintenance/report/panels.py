"""The report's summaries: problems, buckets, disk and latent statistics."""

import math
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import torch
from rich.filesize import decimal

from prebake.errors import CorruptCacheError, counted
from prebake.maintenance.names import bucket_name
from prebake.maintenance.report.markup import Html, tag
from prebake.maintenance.report.problems import DAMAGED, SHOWN, Problems
from prebake.store.format.index import distinct_rows
from prebake.store.format.schema import Content
from prebake.store.format.snapshot import Snapshot

_MOST_BUCKETS = 40


def problems_panel(problems: Problems) -> Html:
    kinds = [
        tag(
            "details.problem.bad" if kind in ("Rejected", DAMAGED) else "details.problem",
            tag("summary", tag("b", f"{count:,}"), kind),
            tag("dl", ((tag("dt", id), tag("dd", reason)) for id, reason in some)),
            tag("p.note", f"The first {SHOWN} are shown.") if count > SHOWN else None,
            open="" if kind in ("Rejected", DAMAGED) else None,
        )
        for kind, (count, some) in problems.kinds.items()
    ]
    return tag(
        "section", tag("h2", "Problems"), tag("div.problems", kinds or tag("p.fine", "None found.")), id="problems"
    )


def _bar(*shares: tuple[str, float]) -> Html:
    return tag("span.bar", (tag(f"i.{kind}", style=f"width:{100 * share:.2f}%") for kind, share in shares))


def buckets_panel(content: Content) -> Html:
    buckets = sorted(enumerate(content.buckets), key=lambda pair: -pair[1].rows)
    most, shown = max(buckets[0][1].rows, 1), buckets[:_MOST_BUCKETS]
    shown.sort(key=lambda pair: (pair[1].frames or 0, pair[1].size[1] / pair[1].size[0] if pair[1].size else 0))
    lines = []
    for number, bucket in shown:
        height, width = bucket.size or (1, 1)
        shape = tag(
            "i", style=f"width:{16 * width / max(width, height):.1f}px;height:{16 * height / max(width, height):.1f}px"
        )
        cells = tag("span.shape", shape), tag("span", bucket_name(asdict(bucket))), _bar(("used", bucket.rows / most))
        lines.append(
            tag("button.line", cells, tag("span.figure", f"{bucket.rows:,}"), data_bucket=number, type="button")
        )
    note = f"The {_MOST_BUCKETS} largest of {len(buckets):,}." if len(buckets) > len(shown) else "Click one to filter."
    return tag(
        "section.panel", tag("h2", "Buckets"), tag("div.lines.buckets", lines), tag("p.note", note), id="buckets"
    )


def disk_usage(snapshot: Snapshot) -> dict[str, tuple[int, int]]:
    """By column: the bytes stored, and those that equal inputs would have taken again."""
    usage = {}
    for record in snapshot.content.encoders:
        try:
            index = snapshot.index(record)
        except CorruptCacheError:
            continue
        for column in (each for each in snapshot.content.columns if each.encoder == record.name):
            field = index.fields[column.field]
            sizes = field.sizes()[field.shape_ids]
            stored = int(sizes[distinct_rows(np.column_stack([index.shard_ids, field.offsets]))[0]].sum())
            usage[column.name] = stored, int(sizes.sum()) - stored
    return usage


def disk_panel(snapshot: Snapshot, usage: dict[str, tuple[int, int]]) -> Html:
    most, lines = max([1, *map(sum, usage.values())]), []
    for column in (each for each in snapshot.content.columns if each.name in usage):
        stored, saved = usage[column.name]
        shape = f"({', '.join('n' if side is None else str(side) for side in column.shape)})" * bool(column.shape)
        name = tag("span", column.name, tag("small", f"{column.dtype} {shape}"))
        lines.append(
            tag(
                "div.line",
                name,
                _bar(("used", stored / most), ("saved", saved / most)),
                tag("span.figure", decimal(stored)),
            )
        )
    saved = sum(saved for _, saved in usage.values())
    note = f"Storing equal inputs once saved {decimal(saved)} (hatched)." if saved else "No two rows share an entry."
    return tag("section.panel", tag("h2", "Disk"), tag("div.lines.disk", lines), tag("p.note", note), id="disk")


def statistics_panel(name: str, samples: Sequence[torch.Tensor]) -> Html:
    vectors = torch.cat(list(samples)).nan_to_num()
    means, stds = vectors.mean(0).tolist(), vectors.std(0, correction=0).tolist()
    reach = max(2, math.ceil(min(max(abs(mean) + std for mean, std in zip(means, stds, strict=True)), 1e30)))
    lines = []
    for channel, (mean, std) in enumerate(zip(means, stds, strict=True)):
        span = tag("i.used", style=f"margin-left:{50 + 50 * (mean - std) / reach:.2f}%;width:{100 * std / reach:.2f}%")
        lines.append(
            tag(
                "div.line",
                tag("span", str(channel)),
                tag("span.bar.axis", span),
                tag("span.figure", f"{mean:+.2f} ± {std:.2f}"),
            )
        )
    note = f"Mean ± std over {counted(len(samples), 'row')}, on an axis from -{reach} to {reach}."
    return tag("section.panel", tag("h2", f"Channels of {name}"), tag("div.lines.channels", lines), tag("p.note", note))
