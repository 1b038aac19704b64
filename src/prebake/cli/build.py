"""`prebake build`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal
from typer import Argument, Option

import prebake
from prebake.cli.output import JsonFlag, reporting, say, say_json, wrong_call
from prebake.cli.settings import TYPES, parse_val, read_config
from prebake.errors import InputError, counted

if TYPE_CHECKING:
    from prebake.builder.report import Report

Text = str | None
Whole = int | None


def option(help: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


def build(
    context: typer.Context,
    source: Annotated[
        Text, Argument(help="A folder, tars, Parquet files or a dataset TOML; local or a URL.", show_default=False)
    ] = None,
    cache: Annotated[Text, Argument(help="A folder or URL that is new, empty or a cache.", show_default=False)] = None,
    config: Annotated[Path | None, option("Read settings from a TOML file. Flags win.", "FILE")] = None,
    model: Annotated[Text, option("A diffusion pipeline: store its latents and text.", "M", "--model")] = None,
    vae: Annotated[Text, option("Store this VAE's latents.", "M")] = None,
    text: Annotated[Text, option("Store this text encoder's embeddings.", "M")] = None,
    no_text: Annotated[bool, option("Leave out the text of --model.", None, "--no-text")] = False,
    features: Annotated[Text, option("Store this vision model's patch tokens.", "M")] = None,
    pixels: Annotated[bool, option("Store the cropped pixels.", None, "--pixels")] = False,
    size: Annotated[Text, option("Scale and crop to this. Default: the model's own size.", "N|WxH")] = None,
    buckets: Annotated[bool, option("Keep aspect ratios, at the area of --size.", None, "--buckets")] = False,
    no_upscale: Annotated[bool, option("Let small pictures have small buckets.", None, "--no-upscale")] = False,
    frames: Annotated[Text, option("Frames in a clip, or several counts. Default: the model's.", "N,...")] = None,
    fps: Annotated[float | None, option("Sample videos at this rate. Default: their own.", "X")] = None,
    take: Annotated[Text, option("Which clips: head (default), middle or chunks.", "PART")] = None,
    flip: Annotated[bool, option("Also encode mirror images.", None, "--flip")] = False,
    crops: Annotated[Whole, option("Encode this many random crops, not the centre.", "N")] = None,
    background: Annotated[Text, option("Behind transparent pixels. Default: white.", "COLOUR")] = None,
    layout: Annotated[Text, option("folder, coco, webdataset, parquet, cifar or toml. Default: detect.", "L")] = None,
    captions: Annotated[Text, option("A folder of caption files; a table, JSON or text file; none.", "PATH")] = None,
    caption_column: Annotated[Text, option("A table's column of captions.", "NAME")] = None,
    image_column: Annotated[Text, option("A Parquet file's column of pictures.", "NAME")] = None,
    caption_extension: Annotated[Text, option("Of caption files. Default: .txt and .caption.", "EXT")] = None,
    line_order: Annotated[Text, option("For one line a picture: natural (default) or string.", "ORDER")] = None,
    lines: Annotated[Text, option("A caption file's lines: alternatives (default), first or whole.", "RULE")] = None,
    default_caption: Annotated[Text, option("For pictures that have none.", "TEXT")] = None,
    max_length: Annotated[Whole, option("Truncate captions to this many tokens.", "N")] = None,
    masks: Annotated[Text, option("A folder of masks to store; alpha; none.", "PATH")] = None,
    control: Annotated[Text, option("A folder of control pictures to encode likewise; none.", "PATH")] = None,
    instances: Annotated[Text, option("COCO instances, to store as masks.", "FILE")] = None,
    categories: Annotated[Text, option("Keep only these instances.", "A,B")] = None,
    classes: Annotated[bool, option("Label pictures by their folder.", None, "--classes")] = False,
    no_classes: Annotated[bool, option("Never label them by folder.", None, "--no-classes")] = False,
    repeats: Annotated[bool, option("Read 10_name folders as repeats and captions.", None, "--repeats")] = False,
    no_splits: Annotated[bool, option("Read train and test folders as any others.", None, "--no-splits")] = False,
    allow_outside: Annotated[bool, option("Let tables name files outside SOURCE.", None, "--allow-outside")] = False,
    val: Annotated[Text, option("Hold out this fraction, or number, of rows.", "N")] = None,
    seed: Annotated[Whole, option("Decides the split and the crops. Default: 0.", "N")] = None,
    precision: Annotated[Text, option("The arithmetic: fp32, bf16, fp16 or auto (default).", "P")] = None,
    dtype: Annotated[Text, option("The storage: fp32, bf16 or fp16. Default: 16 bits.", "P")] = None,
    tiling: Annotated[bool, option("Run the VAE in tiles, to save memory.", None, "--tiling")] = False,
    slicing: Annotated[bool, option("Run the VAE on one row at a time.", None, "--slicing")] = False,
    device: Annotated[Text, option("cpu, cuda:1, cuda:0,cuda:1 or all. Default: the best one.", "D")] = None,
    executor: Annotated[Text, option("local (default) or ray.", "E")] = None,
    workers: Annotated[Whole, option("Processes or Ray actors. Default: one a device.", "N")] = None,
    rank: Annotated[Whole, option("This builder's number. Default: torchrun's or Slurm's.", "N")] = None,
    world_size: Annotated[Whole, option("How many builders share the work.", "N")] = None,
    no_wait: Annotated[bool, option("Leave when this builder's share is done.", None, "--no-wait")] = False,
    batch_size: Annotated[Whole, option("Default: chosen for each encoder.", "N")] = None,
    dry_run: Annotated[bool, option("Show the plan, and write nothing.", None, "--dry-run")] = False,
    rehash: Annotated[bool, option("Read every file again, and retry rejected ones.", None, "--rehash")] = False,
    strict: Annotated[bool, option("Fail if any item is rejected.", None, "--strict")] = False,
    max_rejected: Annotated[float | None, option("Fail above this share of rejects. Default: 0.25.", "X")] = None,
    json: JsonFlag = False,
) -> None:
    """Encode SOURCE into CACHE, doing only what is not done yet. M is a hub name or a folder."""
    flags = {
        name: value
        for name, value in context.params.items()
        if name in TYPES and value is not None and value is not False
    }
    with reporting(), wrong_call():
        settings = (read_config(config) if config else {}) | flags
        if val is not None:
            settings["val"] = parse_val(val)
        if "source" not in settings or "cache" not in settings:
            raise InputError("Give SOURCE and CACHE, or a --config that has both. See prebake build --help.")
        from prebake.cli import arguments

        options, origin = arguments.build_options(settings), arguments.make_source(settings)
    with reporting():
        chosen = arguments.make_encoders(settings)
        report = prebake.build(origin, settings["cache"], encoders=chosen, dry_run=dry_run, **options)
    show_report(settings["cache"], report, json, dry_run)


def show_report(cache: str, report: "Report", json: bool, dry_run: bool) -> None:
    if json:
        say_json(asdict(report))
    else:
        say(_summary(cache, report, dry_run))


def _summary(cache: str, report: "Report", dry_run: bool) -> str:
    splits = ", ".join(f"{count:,} {name}" for name, count in report.splits.items() if count)
    rows = counted(report.rows, "row") + (f" ({splits})" if report.splits["train"] < report.rows else "")
    work = counted(sum(report.encoded.values()), "entry", "entries")
    work += " encoded" if not dry_run else f" to encode (about {decimal(report.estimated_bytes)})"
    parts = [rows, work, f"{sum(report.reused.values()):,} reused"]
    if report.dropped_columns:
        parts.append(f"{counted(len(report.dropped_columns), 'column')} {'to drop' if dry_run else 'dropped'}")
    if report.removed_rows:
        parts.append(f"{counted(len(report.removed_rows), 'row')} {'to remove' if dry_run else 'removed'}")
    if report.rejected:
        parts.append(f"{len(report.rejected):,} rejected")
    if report.warnings:
        parts.append(counted(len(report.warnings), "warning"))
    ending = "Dry run: nothing was written." if dry_run else "This share is done. The last builder will commit."
    ending = f"Snapshot {report.snapshot[:12]}." if report.snapshot else ending
    return f"{cache}: {', '.join(parts)}. {ending}"
