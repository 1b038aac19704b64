"""How an option is declared, and how its declaration becomes a flag and an argument of the library."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, Literal, TypeAlias

import typer

Settings: TypeAlias = Mapping[str, Any]  # by the option's name; only those that the user gave
Command: TypeAlias = Callable[[Settings], None]


class Target(Enum):
    """What takes an option as the keyword argument of its name."""

    SOURCE = auto()
    RECIPE = auto()  # the arguments of `prebake.build` that the recipe checks
    BUILD = auto()  # its other arguments
    CLIPS = auto()
    CAPTIONS = auto()  # `CaptionRules`
    MODELS = auto()  # every encoder that runs a model
    TEXT = auto()  # text encoders and pipelines
    VAE = auto()  # VAEs and pipelines
    FITTING = auto()  # text encoders and pipelines, to fit a small card
    CODEC = auto()  # text encoders, pipelines and features
    HUB = auto()  # the model that is named


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Option:
    """The flag `--batch-size`, the config file's key `batch_size`, and the argument that they become.

    It has no default: what the user leaves out is left out of the call, so that the library's default holds.
    """

    name: str
    type: Any  # of the flag's value: bool for a switch, list[str] for a flag that may be repeated
    help: str | None
    metavar: str | None = None
    to: Target | None = None  # None where the command reads it itself
    sets: tuple[str, Any] | None = None  # a switch passes this argument in place of its own name, and wins
    argument: str | None = None  # its name there, if that is another
    parse: Callable[[Any], Any] | None = None  # checks the value, and returns what to pass. Raises InputError
    config_type: Any = None  # where a config file takes other types than the flag
    path: Literal["always", "if found"] | None = None  # whether a config file's value is relative to that file
    positional: bool = False
    required: bool = False

    def parameter(self) -> inspect.Parameter:
        """As typer would find it in a function's signature."""
        if self.positional:
            described = typer.Argument(help=self.help, show_default=False)
        else:
            described = typer.Option(flag_of(self.name), help=self.help, metavar=self.metavar, show_default=False)
        return inspect.Parameter(
            self.name,
            inspect.Parameter.KEYWORD_ONLY,
            annotation=Annotated[self.type, described],
            default=inspect.Parameter.empty if self.required else None,
        )


def takes(*options: Option) -> Callable[[Command], Callable[..., None]]:
    """Give a command these flags, in this order. It is called with the ones that the user gave."""

    def decorate(command: Command) -> Callable[..., None]:
        def run(**values: Any) -> None:
            command({name: value for name, value in values.items() if value is not None})

        run.__name__ = command.__name__
        run.__doc__ = command.__doc__
        run.__signature__ = inspect.Signature([option.parameter() for option in options])  # type: ignore[attr-defined]
        return run

    return decorate


def parse_settings(options: Sequence[Option], given: Settings) -> Settings:
    settings = dict(given)
    for option in options:
        if option.parse and option.name in given:
            settings[option.name] = option.parse(given[option.name])
    return settings


def arguments_for(target: Target, options: Sequence[Option], settings: Settings) -> dict[str, Any]:
    given = [option for option in options if option.to is target and option.name in settings]
    arguments = {option.argument or option.name: settings[option.name] for option in given if not option.sets}
    for option in given:
        if option.sets and settings[option.name]:
            name, value = option.sets
            arguments[name] = value
    return arguments
