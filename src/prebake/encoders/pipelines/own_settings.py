"""The settings of a pipeline whose family is from outside, where any of them may change the text."""

import inspect
from collections.abc import Mapping
from typing import Any


def is_plain(value: Any) -> bool:
    """Whether JSON holds it, so that it can be in a key."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, Mapping):
        return all(isinstance(name, str) and is_plain(member) for name, member in value.items())
    return value is None or isinstance(value, str | int | float)


def default_arguments(pipeline_class: type) -> dict[str, Any]:
    """Those of its constructor that diffusers would take from model_index.json, and not load as components."""
    components = getattr(pipeline_class, "_optional_components", ())
    parameters = inspect.signature(pipeline_class).parameters
    return {
        name: found.default for name, found in parameters.items() if name not in components and is_plain(found.default)
    }


def stated_arguments(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return _changed({name: config[name] for name in defaults if name in config}, defaults)


def changed_attributes(loaded: Any, bare: Any) -> dict[str, Any]:
    """The public ones that `loaded` was given after it was made, or took from its components."""
    return _changed({name: value for name, value in vars(loaded).items() if not name.startswith("_")}, vars(bare))


def _changed(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in values.items() if is_plain(value)}
    return {name: value for name, value in plain.items() if name not in defaults or value != defaults[name]}
