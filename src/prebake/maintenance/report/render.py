"""The page's HTML, from the files in templates/. Every value that they are given is shown as text."""

import base64
import hashlib
from importlib import resources
from typing import Any

import jinja2
from rich.filesize import decimal

from prebake.errors import counted, printable


def render_page(**values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        finalize=_without_control_codes,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=decimal, counted=counted, percent="{:.2%}".format, thousands="{:,}".format)
    script = _read("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template("page.html")
    return page.render(style=_read("page.css"), script=script, script_digest=digest, **values)


def _read(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text("utf-8")


def _without_control_codes(value: Any) -> Any:
    """Escaping leaves these as they are, and half a surrogate pair could not even be written."""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    return "\n".join(printable(line) for line in value.split("\n"))
