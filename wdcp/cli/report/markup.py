"""Builds HTML. Every string is escaped, unless it is `Markup` that `tag` returned."""

import html
from collections.abc import Iterable

from wdcp.cli.output import printable


class Markup(str):
    pass


Content = str | Iterable["Content"]


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """Build an element. The keyword `class_` becomes `class`, and `aria_label` `aria-label`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{_escaped(content)}</{name}>")


def _escaped(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return html.escape(printable(content))
    return "".join(map(_escaped, content))
