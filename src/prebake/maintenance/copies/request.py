"""What a copy remembers for `update`: the options and the hub's models, and no source and no path."""

from collections.abc import Sequence
from dataclasses import replace

from prebake.maintenance.copies.views import View
from prebake.maintenance.updates.last_build import last_request
from prebake.store.format.request import Request, paths_in
from prebake.store.format.schema import Content, is_reference

_NOT_COPIED = ("exclude", "caption_fixes", "prompts")


def request_of_copy(views: Sequence[View], content: Content) -> Request:
    """The source would bring back the rows that were left out, and the patterns to exclude would name them."""
    # The cache with most references has the others' encoders too.
    request = last_request(max(views, key=lambda view: len(view.content.encoders)).snapshot)
    options = {name: value for name, value in request.options.items() if name not in _NOT_COPIED}
    if content.prompts:
        options["prompts"] = content.prompts
    encoders = [
        replace(asked, call=None) if asked.call and paths_in(asked.call) else asked for asked in request.encoders
    ]
    read = {name for record in content.encoders for name in record.inputs}
    inputs = [name for name in request.inputs if name in read or not is_reference(name)]
    return Request(None, options, encoders, inputs, request.needs)
