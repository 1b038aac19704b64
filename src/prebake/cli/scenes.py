"""`prebake scenes`."""

import math
from typing import Annotated

import prebake
from prebake.cli.build import Text, Whole, option, show_report
from prebake.cli.output import CacheArgument, JsonFlag, reporting, wrong_call
from prebake.cli.settings import parse_size, parse_val
from prebake.errors import InputError


def scenes(
    cache: CacheArgument,
    count: Annotated[int, option("The number of scenes. Raising it renders only the new ones.", "N")],
    seed: Annotated[int, option("Chooses the scenes and the split. Default: 0.", "N")] = 0,
    views: Annotated[int, option("Cameras for each scene. Default: 4.", "N")] = 4,
    size: Annotated[str, option("Of a view. Default: 256.", "N|WxH")] = "256",
    kind: Annotated[str, option("room (default) or object.", "K")] = "room",
    fov: Annotated[str, option("The vertical field of view in degrees, or a range. Default: 45.", "X[,Y]")] = "45",
    textures: Annotated[Text, option("A folder of pictures. Default: procedural textures.", "PATH")] = None,
    antialias: Annotated[bool, option("Four samples a pixel, for colour.", None, "--antialias")] = False,
    processes: Annotated[Whole, option("How many render. Default: one for each core.", "N")] = None,
    vae: Annotated[Text, option("Also store this VAE's latents of each view.", "M")] = None,
    features: Annotated[Text, option("Also store this vision model's patch tokens of each view.", "M")] = None,
    precision: Annotated[str, option("The models' arithmetic: fp32, bf16, fp16 or auto (default).", "P")] = "auto",
    device: Annotated[str, option("Where the models run, as for build.", "D")] = "auto",
    val: Annotated[str, option("Hold out this fraction, or number, of scenes.", "N")] = "0",
    dry_run: Annotated[bool, option("Show the plan, and write nothing.", None, "--dry-run")] = False,
    json: JsonFlag = False,
) -> None:
    """Render seeded multi-view scenes into CACHE."""
    with reporting():
        with wrong_call():
            from prebake.builder.recipe import Options

            recipe = Options(parse_size(size), val=parse_val(val))
            if recipe.size == "auto":
                raise InputError("Scenes have no size of their own. Give one, such as --size 256.")
            source = prebake.scenes.Scenes(
                count,
                seed=seed,
                views=views,
                width=recipe.size[0],
                height=recipe.size[1],
                kind=kind,
                fovy=_radians(fov),
                textures=textures,
                antialias=antialias,
                processes=processes,
            )
            models = ((prebake.encoders.Latents, vae), (prebake.encoders.Features, features))
            encoders = [make(model, precision=precision) for make, model in models if model]
        report = prebake.build(
            source, cache, encoders=encoders, val=recipe.val, seed=seed, device=device, dry_run=dry_run
        )
    show_report(cache, report, json, dry_run)


def _radians(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(",") if "," in text else (text, text))
    except ValueError:
        low = high = math.nan
    if not 5 <= low <= high <= 150:
        raise InputError(f"--fov takes degrees from 5 to 150, or a range such as 40,70, not {text!r}.")
    return math.radians(low), math.radians(high)
