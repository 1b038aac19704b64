"""`prebake verify`, `prebake gc` and `prebake report`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from typer import Option

from prebake.cli.output import CacheArgument, JsonFlag, reporting, say, say_json, wrong_call
from prebake.errors import InputError, counted, listed

if TYPE_CHECKING:
    from prebake.maintenance.gc import Collection
    from prebake.maintenance.reencode import Reencoded
    from prebake.maintenance.verify import Verdict

_MOST_LINES = 20


def verify(
    cache: CacheArgument,
    repair: Annotated[bool, Option("--repair", help="Keep what is good, and remove what is not.")] = False,
    encode: Annotated[
        int | None, Option(min=1, metavar="N", help="Also encode N entries of each model again, and compare.")
    ] = None,
    source: Annotated[str | None, Option(metavar="PATH", help="For --encode: where the pictures are now.")] = None,
    model: Annotated[
        list[str] | None, Option("--model", metavar="M", help="For --encode: a model or pipeline. May be repeated.")
    ] = None,
    device: Annotated[str | None, Option(metavar="D", help="For --encode: where the models run.")] = None,
    json: JsonFlag = False,
) -> None:
    """Check every entry, shard and snapshot. Exits with 1 unless the cache is whole."""
    from prebake.maintenance.repair import verify

    with wrong_call():
        if encode is None and (source or model or device):
            raise InputError("--source, --model and --device go with --encode N.")
    with reporting():
        verdict = verify(cache, repair)
        results: list[Reencoded] | None = None
        if encode and verdict.ok:
            from prebake.maintenance.reencode import reencode

            results = reencode(cache, encode, source, model or (), device or "auto")
    ok = verdict.ok and (results is None or _outcome(results) == "agrees")
    if json:
        described = asdict(verdict)
        if encode:
            described["encoded"] = [asdict(result) for result in results or ()]
        say_json(described | {"ok": ok})
    else:
        _show_verdict(cache, verdict, repair, results)
    raise typer.Exit(0 if ok else 1)


def _outcome(results: "list[Reencoded]") -> str:
    found = {result.result for result in results}
    if "differs" in found:
        return "differs"
    return "agrees" if "agrees" in found else "not checked"


def _encoding_advice(results: "list[Reencoded]") -> str:
    if _outcome(results) == "differs":
        return "It is whole, but stale. Run the build again with --rehash, which encodes what differs."
    if _outcome(results) == "not checked":
        return "It is whole, but nothing could be encoded again."
    unchecked = [result.encoder for result in results if result.result == "not checked"]
    return f"It is whole, but {listed(unchecked)} could not be encoded again." if unchecked else "All is well."


def _show_verdict(cache: str, verdict: "Verdict", repair: bool, results: "list[Reencoded] | None") -> None:
    for label, pairs in (("repaired", verdict.repaired), ("damaged", verdict.damaged)):
        for path, text in pairs[:_MOST_LINES]:
            say(f"{label} {path}: {text}")
        if len(pairs) > _MOST_LINES:
            say(f"... and {len(pairs) - _MOST_LINES:,} more (see --json)")
    for encoder in sorted({encoder for _, encoder in verdict.rows}):
        ids = [id for id, name in verdict.rows if name == encoder]
        say(f"{encoder} cannot be read for {counted(len(ids), 'row')}: {listed(ids, _MOST_LINES)}")
    for id, count in verdict.older.items():
        say(f"the older snapshot {id[:12]} lacks {counted(count, 'entry', 'entries')}")
    for result in results or ():
        say(f"{result.encoder}: {result.result}: {result.reason}.")
    if results is not None:
        advice = _encoding_advice(results)
    elif verdict.ok:
        advice = "All is well."
    elif verdict.busy:
        advice = f"Another program holds {listed(verdict.busy)}. Close it, and repair again before the next build."
    elif verdict.damaged and repair:
        advice = (
            "What is left fails no checksum, so it stays. If the cache is being copied, let the copy finish. "
            "If not, run the build again, which encodes only what is missing."
        )
    elif verdict.damaged:
        advice = "Run this with --repair, and then the build again, which encodes only what is lost."
    else:
        advice = "Run the build again, which encodes only what is missing."
    checked = f"{counted(verdict.entries, 'entry', 'entries')} in {counted(verdict.shards, 'shard')}"
    say(f"{cache}: checked {checked} ({decimal(verdict.bytes)}). {advice}")


def gc(
    cache: CacheArgument,
    keep: Annotated[int | None, Option(min=1, metavar="N", help="Keep only the last N snapshots in use.")] = None,
    unfinished: Annotated[bool, Option("--unfinished", help="Drop the work of builds that did not finish.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be done.")] = False,
    json: JsonFlag = False,
) -> None:
    """Compact small or mostly dead shards, and free what is no longer needed."""
    from prebake.maintenance.gc import collect

    with reporting():
        done = collect(cache, keep, unfinished, dry_run)
    if json:
        say_json(asdict(done))
    else:
        _show_collection(cache, done)


def _show_collection(cache: str, done: "Collection") -> None:
    shards = counted(done.shards_rewritten, "shard")
    snapshots = counted(len(done.snapshots_dropped), "snapshot")
    if done.dry_run:
        say(f"{cache}: would compact {shards}, drop {snapshots} and free about {decimal(done.freed_bytes)}.")
    else:
        say(f"{cache}: compacted {shards}, dropped {snapshots} and freed about {decimal(done.freed_bytes)}.")
    if done.columns_lost:
        names = listed(done.columns_lost, len(done.columns_lost))
        say(f"{'Would lose' if done.dry_run else 'Lost'} these columns for good: {names}")
    if done.shards_left:
        say(f"The disk had no room to compact {counted(done.shards_left, 'shard')}. Free some space and run gc again.")
    if done.busy:
        say(f"Another program holds {counted(len(done.busy), 'file')}, left for the next gc: {listed(done.busy, 3)}")
    if others := len(done.snapshots_kept[1:]):
        say(
            f"--keep 1 would drop {counted(others, 'other snapshot')} and free {decimal(done.old_snapshot_bytes)} more."
        )
    if done.rolled_back:
        ids = listed([id[:12] for id in done.rolled_back])
        say(f"{'Would lose' if done.dry_run else 'Lost'} the way forward to these newer snapshots: {ids}")
    if done.unfinished_bytes:
        say(f"--unfinished would free {decimal(done.unfinished_bytes)} more, of work that no snapshot uses.")


def report(
    cache: CacheArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
    rows: Annotated[int, Option(min=1, metavar="N", help="Show a sample of this many rows.")] = 120,
    source: Annotated[str | None, Option(metavar="PATH", help="Where the pictures are now.")] = None,
    vae: Annotated[str | None, Option(metavar="M", help="Decode the latents with this VAE.")] = None,
    snapshot: Annotated[str | None, Option(metavar="ID", help="Default: the current one.")] = None,
) -> None:
    """Write one self-contained HTML page that shows what the model will see."""
    with reporting():
        from prebake.maintenance.report.page import write_report

        size = write_report(cache, output, rows, source, vae, snapshot)
    say(f"{output}: {decimal(size)}")
