"""`prebake update`."""

from dataclasses import replace

from prebake.cli.build import show_report, with_config
from prebake.cli.declare import Option, Settings, parse_settings, takes
from prebake.cli.options import BUILD_OPTIONS, CACHE, CONFIG_KEYS
from prebake.cli.output import reporting, wrong_call
from prebake.cli.values import parse_names
from prebake.errors import InputError

_OPTIONS = (
    replace(CACHE, help=None),
    Option("source", str, "Where the source is now; none for the cache's own rows.", "PATH"),
    Option("drop", list[str], "Leave out this column. It may be repeated.", "NAME"),
    Option("reset", list[str], "Forget this flag of the last build, such as flip. It may be repeated.", "FLAG"),
    *(option for option in BUILD_OPTIONS if not option.positional),
)
_REMEMBERED_AS = {"exclude_from": "exclude", "captions": "caption_fixes"}


@takes(*_OPTIONS)
def update(flags: Settings) -> None:
    """Repeat the last build of CACHE, with these flags as changes. What has not changed needs no model."""
    with reporting(), wrong_call():
        settings = parse_settings(_OPTIONS, with_config(flags))
        if "cache" not in settings:
            raise InputError("Give CACHE, or a --config that has it. See prebake update --help.")
        drop, reset = (
            [name for own in settings.get(key, ()) for name in parse_names(own)] for key in ("drop", "reset")
        )
        reset = [name.lstrip("-").replace("-", "_") for name in reset]
        if unknown := sorted(set(reset) - {option.name for option in CONFIG_KEYS if not option.positional}):
            raise InputError(f"--reset takes the name of a flag, such as flip or exclude, not {unknown[0]!r}.")
        reset += [_REMEMBERED_AS[name] for name in reset if name in _REMEMBERED_AS]
    with reporting():
        from prebake.cli.changes import update_by_flags

        report = update_by_flags(settings, drop, reset)
    show_report(report, settings)
