"""musubi-tuner's [[datasets]], as config_utils.py and datasources.py read them at commit 30c658c."""

from collections.abc import Callable

from prebake.errors import listed, whole_number
from prebake.media.references import ReferenceSize
from prebake.media.sizing import side_of
from prebake.sources.base import Treatment
from prebake.sources.captions.sidecars import Sidecars, endings_for
from prebake.sources.paths import Place
from prebake.sources.trainers.config import Table
from prebake.sources.trainers.sizes import as_size, kohya_sizes
from prebake.sources.trainers.subsets import Subset, is_video

# In the order in which the trainer prefers them.
_PLACES = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")


def read_dataset(dataset: Table, subset_at: Callable[[Place], Subset]) -> Subset:
    key = next((key for key in _PLACES if dataset.peek(key)), None)
    if key is None or (place := dataset.place(dataset.get(key, ""))) is None:
        raise dataset.error(
            f"each [[datasets]] needs one of {listed(_PLACES)} (musubi-tuner), or [[datasets.subsets]] (sd-scripts)."
        )
    subset = subset_at(place if key.endswith("_directory") else place.parent)
    subset.expect_references(key.startswith("image"))
    if subset.as_trainer:
        sizes = kohya_sizes(dataset) if subset.reads_sizes else ()
        subset.treatment = Treatment(sizes, reference_size=_control_size(dataset))
    if key.endswith("_directory"):
        _read_folder(subset, dataset, takes_videos=key == "video_directory")
    else:
        subset.gather_named(subset.entries(place), place.name)
    repeats = whole_number("num_repeats", dataset.get("num_repeats", 1), 0)
    for item in subset.items:
        item.repeats = repeats
    return subset


def _control_size(dataset: Table) -> ReferenceSize:
    """Each key has older names too."""
    keeps = [dataset.get(f"{model}no_resize_control", False) for model in ("", "flux_kontext_", "qwen_image_edit_")]
    if resolution := dataset.any("control_resolution") or dataset.any("qwen_image_edit_control_resolution"):
        return side_of(as_size(dataset, "control_resolution", resolution))
    return "own" if any(keeps) else "target"


def _read_folder(subset: Subset, dataset: Table, takes_videos: bool) -> None:
    extension = dataset.get("caption_extension", "")
    control = dataset.place(dataset.get("control_directory", ""))
    sidecars = Sidecars(subset.folder, subset.scan, "whole", endings_for(extension))
    subset.pass_over_all(subset.walk(sidecars, [control]))
    subset.attach_controls(control, numbered=True)
    bare = subset.gather(sidecars)
    others = {item.id for item in subset.items if is_video(item) != takes_videos}
    subset.drop(others, "a video_directory gives only videos" if takes_videos else "an image_directory gives no videos")
    if extension and not takes_videos:
        subset.drop(bare, f"it has no {extension} file, so musubi-tuner leaves it out")
