import inspect
from importlib import import_module

from support import interface
from support.files import ROOT


def test_the_public_names_signatures_and_flags_are_as_pinned():
    """A line may be added, or gain an optional argument. Any other change breaks someone's program."""
    assert list(interface.pins()) == (ROOT / "tests/docs/interface.txt").read_text().splitlines()


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == interface.reference(), "Run make reference"


def test_every_public_module_is_listed_and_every_public_name_is_described():
    package = ROOT / "src/prebake"
    declaring = [path for path in package.rglob("*.py") if "\n__all__ = " in path.read_text(encoding="utf-8")]
    found = {".".join(path.relative_to(package).with_suffix("").parts).removesuffix("__init__") for path in declaring}
    assert {name.rstrip(".") for name in found} == set(interface.MODULES)
    for module in (import_module(f"prebake.{name}".rstrip(".")) for name in interface.MODULES):
        for name, value in ((name, getattr(module, name)) for name in module.__all__):
            if inspect.isclass(value) or inspect.isfunction(value):
                assert not (value.__doc__ or f"{name}(").startswith(f"{name}("), name
