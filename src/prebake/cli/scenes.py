"""`prebake scenes`."""

from dataclasses import replace
from typing import Any

import prebake
from prebake.cli.build import show_report
from prebake.cli.declare import Option, Settings, Target, arguments_for, parse_settings, takes
from prebake.cli.options import CACHE, DEVICE, DRY_RUN, FEATURES, JSON, PRECISION, SEED, SIZE, VAE, VAL
from prebake.cli.output import reporting, wrong_call
from prebake.cli.values import parse_fov
from prebake.errors import InputError

_OPTIONS = (
    replace(CACHE, help=None, required=True),
    Option(
        "count",
        int,
        "The number of scenes. Raising it renders only the new ones.",
        "N",
        to=Target.SOURCE,
        required=True,
    ),
    replace(SEED, help="Chooses the scenes and the split. Default: 0."),
    Option("views", int, "Cameras for each scene. Default: 4.", "N", to=Target.SOURCE),
    replace(SIZE, help="Of a view. Default: 256."),
    Option("kind", str, "room (default) or object.", "K", to=Target.SOURCE),
    Option("fov", str, "The vertical field of view in degrees, or a range. Default: 45.", "X[,Y]", parse=parse_fov),
    Option("textures", str, "A folder of pictures. Default: procedural textures.", "PATH", to=Target.SOURCE),
    Option("antialias", bool, "Four samples a pixel, for colour.", to=Target.SOURCE),
    Option("processes", int, "How many render. Default: one for each core.", "N", to=Target.SOURCE),
    replace(VAE, help="Also store this VAE's latents of each view."),
    replace(FEATURES, help="Also store this vision model's patch tokens of each view."),
    replace(PRECISION, help="The models' arithmetic: fp32, bf16, fp16 or auto (default)."),
    replace(DEVICE, help="Where the models run, as for build."),
    replace(VAL, help="Hold out this fraction, or number, of scenes."),
    DRY_RUN,
    JSON,
)


@takes(*_OPTIONS)
def scenes(flags: Settings) -> None:
    """Render seeded multi-view scenes into CACHE."""
    with reporting():
        with wrong_call():
            from prebake.cli.arguments import recipe_arguments
            from prebake.cli.models import encoders_of_flags

            settings = parse_settings(_OPTIONS, flags)
            arguments = recipe_arguments(settings) | arguments_for(Target.BUILD, _OPTIONS, settings)
            source = prebake.scenes.Scenes(**_scene_arguments(settings))
            encoders = encoders_of_flags(settings)
        report = prebake.build(source, settings["cache"], encoders=encoders, **arguments)
    show_report(report, settings)


def _scene_arguments(settings: Settings) -> dict[str, Any]:
    from prebake.media import sizing

    arguments = arguments_for(Target.SOURCE, _OPTIONS, settings)
    if "seed" in settings:
        arguments["seed"] = settings["seed"]
    if "fov" in settings:
        arguments["fovy"] = settings["fov"]
    if "size" in settings:
        size = sizing.parse_size(settings["size"])
        if not isinstance(size, tuple):
            raise InputError("Scenes have no size of their own. Give one, such as --size 256.")
        arguments["width"], arguments["height"] = size
    return arguments
