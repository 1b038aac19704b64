"""A build's options and encoders: checked, and then settled against the source and each other."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from prebake.builder.derived import link
from prebake.builder.references import reference_count, with_references
from prebake.builder.resolutions import Resolutions
from prebake.encoders.base import ColumnSpec, Encoder, Environment, PreparedEncoder
from prebake.encoders.models.pinning import Pins, run_pinned
from prebake.encoders.simple import IfPresent, Pixels, supplied
from prebake.encoders.views import per_view
from prebake.errors import InputError, fraction, whole_number
from prebake.media.caption_rules import CaptionRules
from prebake.media.clips import Clips, frame_counts
from prebake.media.colour import WHITE, parse_colour
from prebake.media.limits import Unusable
from prebake.media.references import ReferenceSize, parse_reference_size
from prebake.media.sizing import Buckets, Framing, Size, default_step, nominal_area, parse_size, side_of
from prebake.media.text import clean_caption
from prebake.sources.base import Items, Scan, Treatment
from prebake.sources.captions.fixes import parse_fixes
from prebake.sources.exclusion import parse_patterns
from prebake.sources.inputs import loaded_bytes
from prebake.store.format.writer import SHARD_BYTES
from prebake.store.memo import Memo
from prebake.store.tensor import Shape

_log = logging.getLogger("prebake")
_USUAL_FRAMES = 81  # for a video VAE that comes without its pipeline


@dataclass(frozen=True)
class Options:
    size: Any = None
    flip: bool = False
    crops: int = 1
    val: float = 0
    seed: int = 0
    batch_size: int | None = None
    rehash: bool = False
    max_rejected: float = 0.25
    shard_bytes: int = SHARD_BYTES
    background: Any = WHITE
    clips: Clips | None = None
    reference_size: ReferenceSize = "auto"
    caption_rules: CaptionRules | None = None
    prompts: Sequence[str] = ()
    exclude: Sequence[str] = ()
    caption_fixes: Any = ()  # each becomes a CaptionFix
    multiple: int = 1  # that sides must have for the sake of encoders which are not here

    def __post_init__(self) -> None:
        checked = {
            "size": parse_size(self.size),
            "background": parse_colour(self.background),
            "flip": bool(self.flip),
            "crops": whole_number("crops", self.crops),
            "val": _val(self.val),
            "seed": whole_number("seed", self.seed, 0),
            "batch_size": None if self.batch_size is None else whole_number("batch_size", self.batch_size),
            "max_rejected": fraction("max_rejected", self.max_rejected),
            "shard_bytes": whole_number("shard_bytes", self.shard_bytes),
            "reference_size": parse_reference_size(self.reference_size),
            "prompts": _prompts(self.prompts),
            "exclude": parse_patterns(self.exclude),
            "caption_fixes": parse_fixes(self.caption_fixes),
        }
        if not isinstance(self.caption_rules, CaptionRules | None):
            raise InputError(f"caption_rules must be a prebake.CaptionRules, not {self.caption_rules!r}.")
        if not isinstance(self.clips, Clips | None):
            raise InputError(f"clips must be a prebake.Clips, such as Clips(33, fps=16), not {self.clips!r}.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def for_views(self, encoders: Sequence[PreparedEncoder], colour: Shape) -> list[PreparedEncoder]:
        """The encoders of scenes whose `color` has this shape."""
        size = colour[3], colour[2]
        if self.flip or self.crops > 1 or self.clips or self.size not in (None, "auto", size):
            raise InputError(
                "Scenes take no flip, crops, clips or size, which would part the pictures from their cameras. "
                "Render them at the size that you need, and vary them with RandomWorldRotation and SampleViews."
            )
        check_size(size, encoders)
        return [per_view(encoder, colour) if encoder.framed else encoder for encoder in encoders]

    @property
    def stated_rules(self) -> dict[str, Any] | None:
        """The caption rules, unless they change nothing."""
        rules = asdict(self.caption_rules or CaptionRules())
        return None if rules == asdict(CaptionRules()) else rules

    @property
    def has_size(self) -> bool:
        size = self.size.side if isinstance(self.size, Buckets) else self.size
        return size not in (None, "auto")

    def resolutions(
        self, encoders: Sequence[PreparedEncoder], treatments: Sequence[Treatment] = ()
    ) -> Resolutions | None:
        """None when no encoder reads a picture."""
        framed = [encoder for encoder in encoders if encoder.framed]
        if not framed:
            if self.flip or self.crops > 1 or self.clips:
                raise InputError(
                    "flip, crops and clips need an encoder that reads pictures, such as Pixels or Latents."
                )
            return None
        multiple = math.lcm(self.multiple, *(encoder.multiple for encoder in framed))
        stills = all(encoder.frames.takes(1) for encoder in framed if encoder.frames)
        framing = Framing(None, self.flip, self.crops, self.seed, self.background, stills=stills)
        if isinstance(self.size, Buckets) and any(own.sizes for own in treatments):
            raise InputError("The config has its own resolutions and buckets. To overrule them, give --size too.")
        asked = [own.sizes for own in treatments if own.sizes] or [(self.size,)]
        by_treatment = [[size for given in own for size in _settled(given, framed, multiple)] for own in asked]
        sizes = list(dict.fromkeys(size for own in by_treatment for size in own))
        sizes.sort(key=lambda size: nominal_area(size) if size else 0)
        framing = replace(framing, clips=_settle_clips(self.clips, framed))
        return Resolutions(
            framings=tuple(replace(framing, size=size) for size in sizes),
            chosen=tuple(tuple(sorted(set(map(sizes.index, own)))) for own in by_treatment),
            named=len(sizes) > 1 or (isinstance(self.size, Buckets) and isinstance(self.size.side, tuple)),
            multiple=multiple,
        )

    @classmethod
    def described(cls, recipe: Mapping[str, Any]) -> "Options":
        """One that frames pictures as `describe` says, and fails for no number of rejections."""
        size = Buckets(**recipe["buckets"]) if recipe["buckets"] else recipe["size"]
        clips = Clips(**recipe["clips"]) if recipe["clips"] else None
        options = {name: recipe[name] for name in ("flip", "crops", "seed", "background")}
        options |= {name: recipe[name] for name in ("reference_size", "multiple") if name in recipe}
        if "caption_rules" in recipe:
            options["caption_rules"] = CaptionRules(**recipe["caption_rules"])
        if recipe.get("sized_by_source"):
            size = None
        return cls(size, clips=clips, max_rejected=1, **options)

    def describe(self, resolutions: Resolutions | None, has_references: bool, scan: Scan) -> dict[str, Any]:
        """What came after the first release is left out where it is not used, so that snapshots keep their ids."""
        clips = resolutions and resolutions.first.clips
        described = {
            **(resolutions.describe() if resolutions else {"size": None, "buckets": None}),
            "clips": vars(clips) if clips else None,
            "background": list(self.background),
            **{name: getattr(self, name) for name in ("flip", "crops", "val", "seed")},
        }
        if resolutions and (resolutions.named or has_references):
            described["multiple"] = resolutions.multiple
        if has_references:
            described["reference_size"] = self.reference_size
        if self.stated_rules:
            described["caption_rules"] = self.stated_rules
        if scan.treatments:
            described |= {"as_trainer": True, "sized_by_source": bool(scan.treatments[0].sizes)}
        return described


@dataclass(frozen=True)
class Recipe:
    """All that decides a build's encoders, in a form that another process can prepare for its own device."""

    options: Options
    encoders: Sequence[Encoder]
    supplied: Sequence[PreparedEncoder]  # of the source's own tensors
    views: Shape | None
    precisions: Mapping[str, str]  # by encoder
    memo: Memo
    item_inputs: Sequence[str]
    asked: Sequence[tuple[Encoder, list[str]]]  # as they were given, each with the names of what it became
    resolutions: Resolutions | None = None
    description: Mapping[str, Any] = field(default_factory=dict)  # for the snapshot
    pins: Pins = field(default_factory=dict)  # the hub's commits, which the first `prepare` fills in

    def prepare(self, device: torch.device, native_bf16: Callable[[], bool] | None = None) -> list[PreparedEncoder]:
        environment = Environment(device, self.memo, self.precisions, native_bf16)
        steps = [partial(encoder._prepare, environment) for encoder in self.encoders]
        prepared = [*run_pinned(steps, self.pins), *self.supplied]
        return link(self.options.for_views(prepared, self.views) if self.views else prepared, self.item_inputs)


def settle_encoders(
    options: Options,
    wanted: Sequence[Encoder],
    items: Items,
    scan: Scan,
    precisions: Mapping[str, str],
    device: torch.device,
    native_bf16: Callable[[], bool],
) -> tuple[Recipe, list[PreparedEncoder]]:
    """`precisions` are those that the cache was built with. The recipe that comes back lacks only its sizes."""
    present = [own for own in wanted if not isinstance(own, IfPresent) or own.input in items.input_names]
    if not present and scan.pixels_by_default:
        present = [Pixels()]
        wanted = [*present, *wanted]
    made = dict(zip((own.name for own in present), with_references(present, items, scan), strict=True))
    recipe = Recipe(
        options=options,
        encoders=[encoder for group in made.values() for encoder in group],
        supplied=_supplied_encoders(items, scan),
        views=scan.views,
        precisions=precisions,
        memo=scan.memo,
        item_inputs=list(items.input_names),
        asked=[(own, [encoder.name for encoder in made.get(own.name, ())]) for own in wanted],
    )
    with scan.memo.excerpt() as facts:
        prepared = recipe.prepare(device, native_bf16)
    if not prepared:
        raise InputError("Nothing to encode. Name an encoder: --model, --vae, --text, --features or --pixels.")
    columns = [encoder.column(field) for encoder in prepared for field in encoder.columns]
    check_names([*columns, "label"] if scan.classes else columns)
    _check_prompts(options.prompts, prepared)
    chosen = {encoder.name: encoder.settings["precision"] for encoder in prepared if "precision" in encoder.settings}
    return replace(recipe, precisions=chosen, memo=Memo(facts)), prepared


def settle_sizes(recipe: Recipe, encoders: Sequence[PreparedEncoder], items: Items, scan: Scan) -> Recipe:
    """The recipe that comes back leaves nothing to choose."""
    options, has_references = recipe.options, any(encoder.references for encoder in encoders)
    if options.reference_size != "auto" and not has_references:
        raise InputError("reference_size is for references, and this build has none. Give some (--references).")
    if reference_count(items, scan) and not has_references:
        scan.warn("references", "ignored: no encoder here reads them. A VAE or --pixels would")
    resolutions = options.resolutions(encoders, scan.treatments)
    return replace(recipe, resolutions=resolutions, description=options.describe(resolutions, has_references, scan))


def _prompts(given: Any) -> tuple[str, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(prompt, str) for prompt in given):
        raise InputError(f"prompts must be a list of texts, not {given!r:.60}.")
    try:
        return tuple(map(clean_caption, given))
    except Unusable as error:
        raise InputError(f"A prompt cannot be used: {error}.") from error


def _check_prompts(prompts: Sequence[str], encoders: Sequence[PreparedEncoder]) -> None:
    if not prompts or any(encoder.encodes_empty for encoder in encoders):
        return
    if seeing := next((encoder for encoder in encoders if encoder.varies == "both"), None):
        raise InputError(
            f"{seeing.name} encodes a caption together with its row's pictures, and a prompt has none. "
            "Leave out the prompts, and validate on rows that are held out (--val)."
        )
    raise InputError("Prompts need a text encoder. Name one: --model or --text.")


def _supplied_encoders(items: Items, scan: Scan) -> list[PreparedEncoder]:
    if not scan.stored:
        return []
    first = next(iter(items)).take(np.arange(1)).items()[0]
    sizes = {name: loaded_bytes(first.inputs.get(name)) for name in scan.stored}
    # One batch size for all, or an interrupted build would hold rows that lack only their smallest tensor.
    batch = min(4 if scan.views else 1024, max(1, (4 << 20) // (sum(sizes.values()) or 1 << 17)))
    encoders = []
    for name, role in scan.stored.items():
        column = ColumnSpec(role, views=bool(scan.views) and name not in scan.viewless)
        encoders.append(supplied(name, column, sizes[name], batch, scan.imported))
    return encoders


def _val(val: Any) -> float:
    if isinstance(val, float) and 0 <= val < 1:
        return val or 0
    if isinstance(val, bool) or not hasattr(val, "__index__") or val < 0:
        raise InputError(f"val must be a fraction below 1 or a whole number of rows, not {val!r}.")
    return int(val)


def _native_size(encoders: Sequence[PreparedEncoder]) -> Size | None:
    # A VAE's size is the one that training happens at; a feature model resizes for itself.
    for encoder in sorted(encoders, key=lambda encoder: encoder.kind != "latents"):
        if encoder.native_size:
            _log.info("size: %dx%d, the model's own (%s)", *encoder.native_size, encoder.origin)
            return encoder.native_size
    return None


def _settled(size: Any, encoders: Sequence[PreparedEncoder], multiple: int) -> list[Size | Buckets | None]:
    if isinstance(size, Buckets):
        sides = size.side if isinstance(size.side, tuple) else [size.side]
        return [_settle_buckets(replace(size, side=side), encoders, multiple) for side in sides]
    if size == "auto":
        size = _native_size(encoders)
    if size is not None:
        check_size(size, encoders)
    return [size]


def _settle_buckets(buckets: Buckets, encoders: Sequence[PreparedEncoder], multiple: int) -> Buckets:
    side: Any = buckets.side
    if side == "auto":
        native = _native_size(encoders)
        if native is None:
            raise InputError("Buckets need a side, and no model here has a size of its own. Give a size.")
        side = side_of(native)
    step = buckets.step or default_step(side, multiple)
    if step % multiple:
        raise InputError(
            f"The step of Buckets is {step}, but the encoders need a multiple of {multiple}. (In a trainer's config, "
            "that is bucket_reso_steps.)"
        )
    if side < step:
        raise InputError(f"The side of Buckets, {side}, must be at least its step, {step}.")
    return replace(buckets, side=int(side), step=int(step))


def _settle_clips(clips: Clips | None, encoders: Sequence[PreparedEncoder]) -> Clips | None:
    rules = {encoder.name: encoder.frames for encoder in encoders if encoder.frames}
    if clips is None and not rules:
        return None
    clips = clips or Clips("auto")
    if clips.frames == "auto":
        if not rules:
            raise InputError("No model here has a number of frames of its own. Give one (--frames).")
        longest = min(rule.usual or _USUAL_FRAMES for rule in rules.values())
        counts = [count for count in range(2, longest + 1) if all(rule.takes(count) for rule in rules.values())]
        _log.info("frames: as many as each video has, up to the model's own %d (see --frames)", counts[-1])
        return replace(clips, frames=counts)
    for name, rule in rules.items():
        for count in itertools.filterfalse(rule.takes, frame_counts(clips)):
            below = max(count - (count - rule.first) % rule.step, rule.first)
            raise InputError(
                f"{name} cannot take {count} frames: it needs {rule.step}n+{rule.first}. "
                f"Try {below} or {below + rule.step}."
            )
    return replace(clips, frames=frame_counts(clips), fps=clips.fps and float(clips.fps))


def check_size(size: Size, encoders: Iterable[PreparedEncoder]) -> None:
    for encoder in encoders:
        step = encoder.multiple
        if size[0] % step or size[1] % step:
            width, height = (max(1, round(side / step)) * step for side in size)
            raise InputError(
                f"{encoder.name} cannot take {size[0]}x{size[1]}: each side must be a multiple of {step}. "
                f"Try the size {width}x{height}."
            )


def flat_encoders(given: Any) -> list[Encoder]:
    """Lists may nest, so that `[from_pipeline(...), Features(...)]` works."""
    if isinstance(given, Encoder):
        return [given]
    if isinstance(given, list | tuple):
        return [encoder for element in given for encoder in flat_encoders(element)]
    raise InputError(f"encoders must be a list of prebake.encoders, such as [Pixels()], not {given!r:.60}.")


def check_names(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        # Without regard to case, since an encoder's name is also a folder's.
        if name.lower() in seen:
            raise InputError(f"Two columns would be called {name}. Give one of the encoders another name=.")
        seen.add(name.lower())
