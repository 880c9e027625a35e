"""Hides the secrets that a URL may hold: a password, and the values in its query string."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from wdcp.errors import WdcpError

_HIDDEN = "***"
_SECRETS = (
    # An unescaped password may hold any character. Digits before a slash are a port instead.
    re.compile(r"\w:[/\\]{1,2}[^/\\:\[]*:(?!\d+[/,]|/)(.*)@", re.DOTALL),
    # Over HTTP, a lone user name is usually a token.
    re.compile(r"(?:https?|davs?)://([^/:]*)@", re.IGNORECASE),
)
_LINK = re.compile(r"::(?=[a-z][\w+.-]*(?:://|::))", re.IGNORECASE)
_QUERY = re.compile(r"(?!file:|local:)[\w+.-]+:/[^?]*\?(.*)", re.IGNORECASE | re.DOTALL)
# Azure's library adds a SAS token to each request's URL, and some of its errors quote that URL.
_SIGNATURE = re.compile(r"(?<=[?&]sig=)[^&\s'\"]+")
# Shorter secrets are hidden only inside a URL, since they also occur in ordinary words.
_SHORTEST_WORD = 4


def safe_url(url: str) -> str:
    """Return the form of a location that may be shown. A folder's path is unchanged."""
    return _split_secrets(url)[0]


def redact(text: str, url: str) -> str:
    """Hide a URL's secrets in another library's message, which may quote any piece of the URL."""
    safe, secrets = _split_secrets(url)
    text = _SIGNATURE.sub(_HIDDEN, text.replace(url, safe))
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        start = "" if len(secret) >= _SHORTEST_WORD else "(?<=[:=])"
        text = re.sub(start + re.escape(secret), _HIDDEN, text)
    return text


@contextmanager
def hiding_secrets(url: str) -> Iterator[None]:
    """Replace an error that may show a secret with a redacted copy that has no chain of causes."""
    try:
        yield
    except (OSError, WdcpError) as error:
        if safe_url(url) == url and not _SIGNATURE.search(str(error)):
            raise
        copy: Exception
        if not isinstance(error, OSError):
            copy = type(error)(redact(str(error), url))
        elif error.errno:
            copy = OSError(error.errno, redact(str(error.strerror), url))
        else:
            builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            copy = builtin(redact(str(error), url))
        try:
            raise copy from None
        finally:
            copy.__context__ = None  # `from None` only hides it from the standard traceback.


def _split_secrets(url: str) -> tuple[str, list[str]]:
    links, secrets = [], []
    for link in _LINK.split(url):  # fsspec chains URLs with `::`.
        for pattern in _SECRETS:
            if found := pattern.search(link):
                secrets.append(found[1])
                link = link[: found.start(1)] + _HIDDEN + link[found.end(1) :]
        if query := _QUERY.match(link):
            fields = [re.split(r"(?<==)(?=[^=])", one, maxsplit=1) for one in query[1].split("&")]
            secrets += [field[-1] for field in fields]
            hidden = "&".join("".join([*field[:-1], _HIDDEN]) for field in fields)
            link = link[: query.start(1)] + hidden
        links.append(link)
    return "::".join(links), [secret for secret in secrets if secret]
