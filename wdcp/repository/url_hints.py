"""Messages for locations that look like mistakes, each suggesting the correct form."""

import os
import re
import shlex

from wdcp.format.names import FOLDERS, MARKER
from wdcp.repository.redaction import safe_url

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp")

_SCHEMES = "wdcps?|s3a?|gs|gcs|abfss?|az"
# `Path("s3://bucket")` drops a slash, and the result would silently name a local folder.
_MANGLED_URL = re.compile(rf"({_SCHEMES})(:[/\\]{{0,2}}|//)(.*)", re.IGNORECASE | re.DOTALL)
_OTHER_PROTOCOL = re.compile(r"(?:https?|grpcs?|tcp)://(.*)", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"[\w.,-]+:\d{2,5}(/|,|$)")
# Only addresses that no one would choose as a folder's name, unlike `2026-12-25T16:30`.
_HOST = r"localhost|\d{1,3}(\.\d{1,3}){3}|\[[0-9a-fA-F:]+\]|([a-z][\w-]*\.){2,}[a-z]+"
_ADDRESS = rf"([\w.-]+,)*(({_HOST}):\d{{2,5}}|[\w.-]+:7411)(/|,|$)"
_MAY_HOLD_A_TOKEN = re.compile(
    r"""[\s"']*(wdcps?|https?|grpcs?|tcp)(:|//)[/\\]*([^/]*@|.*[?#])"""
    rf"|[^/]*@{_ADDRESS}|wdcp_[\w-]{{43}}@",
    re.IGNORECASE,
)
_HOLDS_A_SAS_TOKEN = re.compile(r"(az|abfss?|https?)://.*[?&]sig=", re.IGNORECASE)
# Other tools' ways to name a bucket, each with the URL that it stands for.
_OTHER_SPELLINGS = {
    r"https://storage\.(?:googleapis|cloud\.google)\.com/(.+)": r"gs://\1",
    r"https://(\w+\.(?:blob|dfs)\.core\.windows\.net)/([^/]+)(.*)": r"az://\2@\1\3",
    r"(?:azure|wasbs?)://(.+)": r"az://\1",
}
_INSIDE_A_RUN = re.compile(rf"(.+?)/({MARKER}|({'|'.join(FOLDERS)})(/[^/]*)?)/*")


def certain_mistake(url: str) -> str | None:
    """Explain a location that is clearly a malformed URL, and so must not become a folder."""
    given, url = url, safe_url(url)
    is_server = url.startswith(("wdcp://", "wdcps://"))
    # These two messages must not quote the URL.
    if _HOLDS_A_SAS_TOKEN.match(given):
        return (
            "A SAS token does not go in the URL. Write az://CONTAINER/my-run, and put the token "
            "in AZURE_STORAGE_SAS_TOKEN, or in `storage_options` as `sas_token`."
        )
    if _MAY_HOLD_A_TOKEN.match(given) or (is_server and url != given):
        return (
            "A server's URL is a host and a run's name, like wdcps://HOST:7411/my-run, with no "
            "@, ? or #. A token goes in WDCP_TOKEN, or in the file that WDCP_TOKEN_FILE names."
        )
    if "\0" in given:
        return f"{url!r} holds a NUL character, which no location can."
    if re.match(_ADDRESS, url):
        return f"For a server write wdcp://{url}, and for a folder ./{url}."
    if (mangled := _MANGLED_URL.fullmatch(url)) and not mangled[3]:
        return f"{url} names nothing. Write it like {mangled[1].lower()}://HOST-OR-BUCKET/my-run."
    if mangled and url != (meant := f"{mangled[1].lower()}://{mangled[3]}"):
        return f"Did you mean {meant}? Give a URL as a string."
    if url != given and "://" not in given:
        return f"{url} is a URL that has lost a slash. Give a URL as a string."
    for pattern, template in _OTHER_SPELLINGS.items():
        if spelling := re.fullmatch(pattern, url):
            return f"Did you mean {spelling.expand(template)}?"
    if other := _OTHER_PROTOCOL.match(url):
        return f"For a server write wdcp://{other[1]}, and for a bucket s3://BUCKET/my-run."
    return None


def guess_mistake(url: str) -> str | None:
    """Guess what was meant by a valid location that turned out to hold no run."""
    if inside := _INSIDE_A_RUN.fullmatch(url):
        return f"{url} is named like a run's own files. Did you mean {inside[1]}?"
    if os.path.isdir(os.path.expanduser(url)):
        return None
    if _HOST_AND_PORT.match(url):
        return f"For a server write wdcp://{url}."
    bare = url.strip()
    bare = bare[1:-1] if re.fullmatch(r"""(["']).*\1""", bare) else bare
    if bare != url:
        return f"{url!r} has spaces or quotes around it. Did you mean {bare or 'a folder'}?"
    if url.startswith("$"):
        return f"{url} starts with a variable. Write out its value."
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


def nothing_saved(url: str) -> str:
    if hint := guess_mistake(url):
        return f"There is no run at {url!r}. {hint}"
    parent = os.path.dirname(url.rstrip("/")) or "."
    beside = "" if parent.endswith(":") else f": {list_command(parent)} shows the runs beside it"
    return f"There is no run at {url}: nothing has been saved there. Check the name{beside}."
