"""HTML in which any plain string is text."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from prebake.errors import printable


class Html(str):
    """Markup that is safe as it is."""


Child: TypeAlias = "str | Iterable[Child] | None"


def _render(child: Child) -> str:
    if isinstance(child, str):
        return child if isinstance(child, Html) else escape("\n".join(map(printable, child.split("\n"))))
    return "".join(map(_render, child or ()))


def tag(kind: str, *children: Child, **attributes: object) -> Html:
    """`kind` is a name and then classes, as in "div.card.wide"."""
    name, *classes = kind.split(".")
    pairs = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{_render(str(value))}"'
        for key, value in pairs.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name in ("img", "input") else f"{_render(children)}</{name}>"))
