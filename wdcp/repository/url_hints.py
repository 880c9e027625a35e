"""Locations that are almost right, and what to type instead."""

import os
import re
import shlex

from wdcp.format.names import FOLDERS, MARKER

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp")

_SCHEMES = "wdcps?|s3a?|gs|gcs|abfs|az"
# `Path("s3://bucket")` has lost a slash, and would quietly become a local folder.
_MANGLED_URL = re.compile(rf"({_SCHEMES})(:[/\\]{{0,2}}|//)(.*)", re.IGNORECASE | re.DOTALL)
_OTHER_PROTOCOL = re.compile(r"(?:https?|grpcs?|tcp)://(.*)", re.IGNORECASE)
_BARE_ADDRESS = re.compile(r"([\w.-]+,)*([\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{2,5}(/|,|$)")
_MAY_HOLD_A_TOKEN = re.compile(
    r"""[\s"']*(wdcps?|https?|grpcs?|tcp)(:|//)[/\\]*([^/]*@|.*[?#])"""
    r"|[^/]*@[\w.-]+:[0-9]{2,5}(/|,|$)",
    re.IGNORECASE,
)
_INSIDE_A_RUN = re.compile(rf"(.+?)/({MARKER}|({'|'.join(FOLDERS)})(/[^/]*)?)/*")


def misspelling(url: str) -> str | None:
    """What is wrong with a location that would otherwise be taken for some new run."""
    if _MAY_HOLD_A_TOKEN.match(url):  # So this message alone does not quote it.
        return (
            "A server's URL is a host and a run's name, like wdcps://HOST:7411/my-run, with no "
            "@, ? or #. A token goes in WDCP_TOKEN, or in the file that WDCP_TOKEN_FILE names."
        )
    if "\0" in url:
        return f"{url!r} holds a NUL character, which no location can."
    if _BARE_ADDRESS.match(url):
        return f"For a server write wdcp://{url}, and for a folder ./{url}."
    if (mangled := _MANGLED_URL.fullmatch(url)) and not mangled[3]:
        return f"{url} names nothing. Write it like {mangled[1].lower()}://HOST-OR-BUCKET/my-run."
    if mangled and url != (meant := f"{mangled[1].lower()}://{mangled[3]}"):
        return f"Did you mean {meant}? Give a URL as a string."
    if other := _OTHER_PROTOCOL.match(url):
        return f"For a server write wdcp://{other[1]}, and for a bucket s3://BUCKET/my-run."
    if os.path.isdir(os.path.expanduser(url)):
        return None
    bare = url.strip()
    bare = bare[1:-1] if re.fullmatch(r"""(["']).*\1""", bare) else bare
    if bare != url:
        return f"{url!r} has spaces or quotes around it. Did you mean {bare or 'a folder'}?"
    if url.startswith("$"):
        return f"{url} starts with a variable. Write out its value, or for that very name ./{url}."
    if os.path.expanduser(url).startswith("~"):
        return f"{url} is in no user's home. Did you mean ~/{url[1:].lstrip('/')}?"
    if url.lower().endswith(CHECKPOINT_SUFFIXES):
        stem = shlex.quote(url.rpartition(".")[0])
        return (
            f"{url} is a file's name, and a run is a folder, such as {stem}. To make a run from "
            f"that file, use `wdcp import {shlex.quote(url)} {stem}`."
        )
    return None


def list_command(root: str) -> str:
    return f"`wdcp list {shlex.quote(root)}`"


def holds_runs(root: str, example: str) -> str:
    return (
        f"{root} is not a wdcp run, but holds runs. Name one, such as {example}; "
        f"{list_command(root)} shows them all."
    )


def inside_a_run(url: str) -> str | None:
    inside = _INSIDE_A_RUN.fullmatch(url)
    return f"{url} is named like a run's own files. Did you mean {inside[1]}?" if inside else None


def nothing_saved(url: str) -> str:
    parent = os.path.dirname(url.rstrip("/")) or "."
    beside = "" if parent.endswith(":") else f": {list_command(parent)} shows the runs beside it"
    return f"There is no run at {url}: nothing has been saved there. Check the name{beside}."
