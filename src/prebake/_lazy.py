"""A package's public names, resolved on first use, so that importing it does not wait for torch."""

from collections.abc import Mapping
from importlib import import_module


def resolve(package: str, homes: Mapping[str, str], name: str) -> object:
    """`homes` has the module of each name, within `package`. A subpackage's is empty."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    module = import_module(f"{package}.{homes[name] or name}")
    return getattr(module, name) if homes[name] else module
