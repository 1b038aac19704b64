"""Which family a cache is of, and refusing by name whatever a trainer cannot take."""

from collections.abc import Collection, Mapping, Sequence

from prebake.compat.exporters._selection import Selection
from prebake.encoders.pipelines.families import FAMILIES
from prebake.errors import InputError, listed

_BUILD = "Build it with --model, or with --family and its files."
_SD_CHANNELS = 4


def family_for(selection: Selection, trainer: str, exported: Mapping[str, Collection[str]]) -> str:
    """The cache's family, if this trainer has it. `exported` has each trainer's families."""
    family = _family(selection)
    if family in exported[trainer]:
        return family
    remedy = "Train from the cache itself, with prebake.Loader."
    for other, families in exported.items():
        if family in families:
            remedy = f"Export it with --to {other}."
    raise InputError(
        f"{selection.storage.label} is a cache of {family}, which cannot be exported to {trainer}: that takes "
        f"{', '.join(exported[trainer])}. {remedy}"
    )


def _family(selection: Selection) -> str:
    label = selection.storage.label
    columns = selection.columns
    require_columns(selection, ["latents"])
    if selection.kind(columns["latents"]) != "latents":
        raise InputError(
            f"{label}: its latents were imported or supplied as tensors, so their model and their normalisation are "
            f"not known, and they cannot be exported. {_BUILD}"
        )
    if "text" not in columns and "text" not in selection.left_out:
        raise InputError(
            f"{label} has no text column, which an export needs, and by which it tells the model's family. "
            "Build it with --model and without --no-text: its latents are kept."
        )
    require_columns(selection, ["text"])
    pipeline = selection.content.pipeline_class
    if pipeline is None:
        is_clip = selection.kind(columns["text"]) == "text" and columns["text"].padding is None
        if is_clip and columns["latents"].shape[0] == _SD_CHANNELS:
            return "sd"
        raise InputError(f"{label}: its text is not a pipeline's, so the model's family is not known. {_BUILD}")
    if selection.setting("text", "rules"):
        return f"a family of your own ({pipeline})"
    # Kontext's text is Flux's.
    if pipeline == "FluxPipeline" and selection.references:
        return "kontext"
    return next((rule.name for rule in FAMILIES if rule.class_name == pipeline), str(pipeline))


def require_columns(selection: Selection, names: Sequence[str]) -> None:
    if left_out := [name for name in names if name in selection.left_out]:
        raise InputError(f"{listed(left_out)} cannot be left out: the export needs that.")
    if missing := [name for name in names if name not in selection.columns]:
        have = listed(list(selection.columns), 10)
        raise InputError(f"{selection.storage.label} has no {listed(missing)} to export, only {have}. {_BUILD}")


def refuse_other_columns(selection: Selection, used: Collection[str], trainer: str, family: str) -> None:
    """An encoder's other fields, such as `latents_std`, came unasked, and go without a refusal."""
    encoders = {selection.columns[name].encoder for name in used}
    others = [column for column in selection.columns.values() if column.encoder not in encoders]
    if others:
        flags = " ".join(f"--leave-out {name}" for name in dict.fromkeys(column.encoder for column in others))
        raise InputError(
            f"{listed([column.name for column in others], 20)} cannot be exported: {trainer} has no place for that in "
            f"{family}'s cache files. To train without, add {flags} (leave_out= in Python)."
        )


def require_axes(selection: Selection, family: str, is_video: bool) -> None:
    latents = selection.columns["latents"]
    if latents.views or len(latents.shape) != (4 if is_video else 3):
        takes = "a video VAE's latents" if is_video else "single pictures, not clips or a scene's views"
        raise InputError(f"{selection.storage.label}: its latents cannot be exported, since {family} takes {takes}.")


def require_sides(selection: Selection, multiple: int, trainer: str, family: str) -> None:
    """The trainer would round other sides down, and then batch latents of different shapes together."""
    if unfit := [row for row in selection.rows if any(side % multiple for side in row.size)]:
        sizes = listed([f"{width}x{height}" for width, height in sorted({row.size for row in unfit})])
        raise InputError(
            f"For {family}, {trainer} needs sides that are multiples of {multiple}, and the cache has {sizes} "
            f"({listed([row.id for row in unfit], 3)}). Update it to a --size that is a multiple of {multiple}, and "
            f"with --buckets at least {8 * multiple}. In Python, Buckets takes step={multiple}."
        )
