"""`prebake info`."""

from typing import Annotated, Any

from rich.filesize import decimal
from typer import Option

from prebake.cli.output import CacheArgument, JsonFlag, reporting, say, say_json, say_table
from prebake.errors import counted, listed
from prebake.maintenance.names import bucket_name, split_counts

_MOST_ROWS = 20
_MOST_CHANNELS = 4


def info(
    cache: CacheArgument,
    snapshot: Annotated[str | None, Option(metavar="ID", help="Default: the current one.")] = None,
    stats: Annotated[bool, Option("--stats", help="Also read the tensors, for each channel's mean and std.")] = False,
    json: JsonFlag = False,
) -> None:
    """Show a cache's rows, columns, buckets and snapshots, and the command that would make it."""
    from prebake.cli.remembered import describe_command
    from prebake.maintenance.info import describe

    with reporting():
        described = describe(cache, snapshot)
        described |= describe_command(cache, described["snapshot"])
        if stats:
            from prebake.maintenance.stats import describe_stats

            described |= describe_stats(cache, described["snapshot"])
    if json:
        say_json(described)
    else:
        _show(cache, described)


def _show(cache: str, described: dict[str, Any]) -> None:
    splits = split_counts(described["splits"])
    disk = f"{decimal(described['bytes'])} in {counted(described['shards'], 'shard')}"
    say(f"{cache}: {counted(described['rows'], 'row')} ({splits}), {disk}")
    if described["snapshot"] != described["current"]:
        say(f"as of snapshot {described['snapshot'][:12]}, which is not the current one")
    say(", ".join(_facts(described)))
    for name in ("classes", "metadata"):
        if described[name]:
            say(f"{name}: {listed(described[name], 12)}")
    say_table([("column", "dtype", "shape", ""), *map(_column, described["columns"])])
    say_table([("encoder", "model", "precision", "disk"), *map(_encoder, described["encoders"])])
    buckets = [bucket for bucket in described["buckets"] if bucket["size"]]
    buckets.sort(key=lambda bucket: -bucket["rows"])
    _table(("bucket (WxH)", "rows"), [(bucket_name(bucket), f"{bucket['rows']:,}") for bucket in buckets])
    snapshots = [_snapshot(snapshot, described["current"]) for snapshot in described["snapshots"]]
    _table(("snapshot", "committed (UTC)", "rows", ""), snapshots)
    if described["command"]:
        say("")
        say(described["command"])
    if left_out := described["not_in_command"]:
        say(f"That command leaves out {listed(left_out, 12)}.")
    if "stats" in described:
        header = f"column ({described['stats_split'] or 'all'} rows)", "channels", "mean", "std"
        say_table([header, *(_stats(name, stats) for name, stats in described["stats"].items())])


def _facts(described: dict[str, Any]) -> list[str]:
    recipe = described["recipe"]
    facts = [counted(described["captions"], "caption")]
    if recipe["flip"]:
        facts.append("mirrored variants")
    if recipe["crops"] > 1:
        facts.append(f"{recipe['crops']} random crops")
    if "sizes" in recipe:
        facts.append(f"at the sizes {listed(recipe['sizes'], 8)}")
    if described["prompts"]:
        facts.append(counted(len(described["prompts"]), "validation prompt"))
    facts.append(f"{described['rejected']:,} rejected")
    facts.append(counted(described["warnings"], "warning"))
    return facts


def _encoder(encoder: dict[str, Any]) -> tuple[str, ...]:
    precision = encoder["settings"].get("precision", "-")
    return encoder["name"], encoder["model"] or "-", precision, decimal(encoder["bytes"])


def _table(header: tuple[str, ...], rows: list[Any]) -> None:
    if rows:
        say_table([header, *rows[:_MOST_ROWS]])
    if len(rows) > _MOST_ROWS:
        say(f"... and {len(rows) - _MOST_ROWS:,} more (see --json)")


def _column(column: dict[str, Any]) -> tuple[str, ...]:
    remarks = []
    if column["codec"] != "raw":
        remarks.append(f"stored as {column['codec']}")
    if normalisation := column["normalisation"]:
        shift, scale = (_numbers(normalisation[key]) for key in ("shift", "scale"))
        folded = f"z folded {normalisation['fold']}x{normalisation['fold']}" if normalisation["fold"] > 1 else "z"
        if normalisation["channel_last"]:
            folded += ", channel last,"
        remarks.append(f"({folded} - {shift}) * {scale}")
    if padding := column["padding"]:
        remarks.append(f"{'padded to' if padding['exact'] else 'up to'} {padding['length']} long")
        if padding["mask"]:
            remarks.append(f"with {padding['mask']}")
    if column["unconditional"] == "zeros":
        remarks.append("dropout gives zeros")
    if column["optional"]:
        remarks.append("some rows lack it")
    if column["imported"]:
        remarks.append("imported: its origin cannot be checked")
    shape = " x ".join("*" if side is None else str(side) for side in column["shape"])
    return column["name"], column["dtype"], shape or "scalar", ", ".join(remarks)


def _numbers(values: list[float]) -> str:
    return f"{values[0]:.6g}" if len(values) == 1 else f"[{values[0]:.4g}, ... {len(values)} channels]"


def _stats(name: str, stats: dict[str, list[float | None]]) -> tuple[str, ...]:
    return name, f"{len(stats['mean']):,}", _channels(stats["mean"]), _channels(stats["std"])


def _channels(values: list[float | None]) -> str:
    """Each value or, of many, their range. --json has them all."""
    finite = [value for value in values if value is not None]
    if len(finite) < len(values):
        return "not finite"
    if len(finite) > _MOST_CHANNELS:
        return f"{min(finite):.4g} to {max(finite):.4g}"
    return ", ".join(f"{value:.4g}" for value in finite)


def _snapshot(snapshot: dict[str, Any], current: str) -> tuple[str, ...]:
    if snapshot["committed"] is None:
        return snapshot["id"][:12], "damaged", "", ""
    when = snapshot["committed"][:19].replace("T", " ")
    return snapshot["id"][:12], when, f"{snapshot['rows']:,}", "current" if snapshot["id"] == current else ""
