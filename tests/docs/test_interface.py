import ast
import inspect
from importlib import import_module

import pytest
from support import interface
from support.files import ROOT

import prebake
from prebake.geometry.tables import Jitter
from prebake.loading.batch_sizes import BucketShape
from prebake.loading.mix import Mix
from prebake.loading.stats import Stats


def test_the_public_names_signatures_and_flags_are_as_pinned():
    """A line may be added, or gain an optional argument. Any other change breaks someone's program."""
    assert list(interface.pins()) == (ROOT / "tests/docs/interface.txt").read_text("utf-8").splitlines()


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


def attributes(kind):
    """Every name with no underscore before it that our classes declare, or set on an instance."""
    found = set()
    for base in kind.__mro__:
        if base.__module__.startswith("prebake"):
            found |= {*vars(base), *inspect.get_annotations(base)}
            nodes = ast.walk(ast.parse(inspect.getsource(base)))
            stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
            found |= {node.attr for node in stored if ast.unparse(node.value) == "self"}
    return {name for name in found if not name.startswith("_")}


def test_public_classes_show_only_their_arguments_their_listed_members_and_these():
    others = {}
    for module, spelling, _, members in interface.names():
        kind = getattr(module, spelling.partition("(")[0], None)
        if inspect.isclass(kind):
            listed = {member.partition("(")[0] for member, _ in members}
            arguments = () if issubclass(kind, Exception) else inspect.signature(kind).parameters
            if names := attributes(kind).difference(listed, arguments):
                others[kind.__name__] = names
    assert others == {
        "ChunkedDataset": {"chunk_files"},
        "CorruptCacheError": {"cause", "file"},
        "Loader": {"batch_sampler"},  # where Lightning looks for `set_epoch`
        "TensorCache": {"hits", "misses", "nbytes"},
    }


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (BucketShape, {"frames", "height", "pixels", "references", "shapes", "width"}),
        (Jitter, {"batched", "sequential"}),
        (Mix, {"classes", "close", "columns", "denormalize", "prompts", "select", "stats", "table", "to_dict"}),
        (Stats, {"mean", "std"}),
    ],
)
def test_what_a_program_is_handed_under_no_public_name_keeps_its_attributes(kind, names):
    assert attributes(kind) == names


def test_the_package_lists_only_its_public_names():
    assert dir(prebake) == sorted(prebake.__all__)
