"""The public names, signatures and flags. `make reference` runs this to write docs/reference.md."""

import dataclasses
import inspect
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path

import typer

import prebake
from prebake.cli import app

MODULES = ["", "errors", "sources", "encoders", "transforms", "denoisers", "scenes", "geometry"]
MODULES += [f"compat.{name}" for name in ("amoe", "cifar", "exporters", "finetrainers", "importers", "zeroverse")]
_MADE_FOR_YOU = ("Cache", "ExportReport", "Random", "Report")
_DUNDERS = ("__call__", "__getitem__", "__iter__", "__len__")
_HEADER = """# Reference

Every public name and flag. All else in the package is private, whatever it is called. `make reference` writes this page
from the docstrings and the commands' help.
"""


def signature(function):
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters))


def members(kind):
    """Each one's spelling and docstring."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("prebake")]
    found = {name: value for base in own[::-1] for name, value in vars(base).items()}
    for name, value in sorted(found.items()):
        if name.startswith("_") and (name not in _DUNDERS or kind.__module__.startswith("prebake.transforms")):
            continue
        if isinstance(value, property | cached_property):
            yield name, value.__doc__
        elif inspect.isfunction(function := getattr(value, "__func__", value)):
            yield name + signature(function), function.__doc__
    if kind.__name__.endswith("Report"):
        yield from ((each.name, None) for each in dataclasses.fields(kind))


def names():
    """Each public name's module, spelling, docstring and members."""
    for module in (import_module(f"prebake.{name}".rstrip(".")) for name in MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value) or (module is prebake and name.endswith("Error")):
                yield module, name, None, []
            elif not callable(value):
                yield module, f"{name} = {value!r}", None, []
            elif not inspect.isclass(value):
                yield module, name + signature(value), value.__doc__, []
            elif issubclass(value, Exception):
                yield module, f"{name}({', '.join(base.__name__ for base in value.__bases__)})", value.__doc__, []
            else:
                yield (
                    module,
                    name + ("" if name in _MADE_FOR_YOU else signature(value)),
                    value.__doc__,
                    [*members(value)],
                )


def commands():
    """Each command's name, help, arguments, and flags with their help."""
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each.name.upper() for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each.param_type_name == "option"]
        flags = [(", ".join(x.opts) + ("" if x.is_flag else f" {x.metavar or 'TEXT'}"), x.help or "") for x in options]
        yield name, command.help, arguments, flags


def pins():
    for module, spelling, _, inner in names():
        yield f"{module.__name__}.{spelling}"
        yield from (f"{module.__name__}.{spelling.partition('(')[0]}.{member}" for member, _ in inner)
    for name, _, arguments, flags in commands():
        yield " ".join(["prebake", name, *arguments])
        yield from (f"prebake {name} {flag}" for flag, _ in flags)


def _table(heading, rows):
    cells = (
        (f"`{name}`".replace("|", "\\|"), " ".join((text or "").split()).replace("|", "\\|")) for name, text in rows
    )
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *(f"| {name} | {text} |" for name, text in cells)])


def reference():
    blocks, last = [_HEADER.strip()], None
    for name, about, arguments, flags in commands():
        blocks += [f"## {' '.join(['prebake', name, *arguments])}", inspect.cleandoc(about), _table("Flag", flags)]
    for module, spelling, about, inner in names():
        if module is not last:
            blocks += [f"## {(last := module).__name__}", inspect.cleandoc(module.__doc__)]
        if about is None:
            if "=" in spelling:
                blocks.append(f"`{spelling}`")
            continue
        text, _, arguments = inspect.cleandoc(about).partition("\n\nArgs:\n")
        blocks.append(f"### {spelling.partition('(')[0]}")
        if "(" in spelling:
            blocks.append(f"`{spelling}`")
        blocks.append(text)
        if arguments:
            blocks.append(_table("Argument", re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE)))
        if inner:
            blocks.append(_table("Member", inner))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    (Path(__file__).parents[2] / "docs" / "reference.md").write_text(reference(), encoding="utf-8")
