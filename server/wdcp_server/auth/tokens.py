"""Bearer tokens: a file of their hashes, and the access that each token grants."""

import hashlib
import os
import secrets
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from wdcp.errors import AccessError, UnauthenticatedError, UnavailableError, UsageError
from wdcp.repository.grpc.tls import read_file
from wdcp.repository.url import check_run_name
from wdcp_server.logs import logger

_HEADING = b"# wdcp tokens, one to a line. Delete a line to revoke its token.\n"


class Grant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    access: Literal["read", "write"]
    # Prefixes match whole segments: `team` covers `team/gpt`, not `teams/gpt`. "" covers all.
    prefixes: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]

    def __post_init__(self) -> None:
        for prefix in filter(None, self.prefixes):
            check_run_name(prefix)

    def check(self, run: str, *, writing: bool) -> None:
        if not any(not one or f"{run}/".startswith(f"{one}/") for one in self.prefixes):
            raise AccessError(
                f"The token named {self.name!r} is only for runs under "
                f"{', '.join(self.prefixes)}. Name one of those, or use another token."
            )
        if writing and self.access != "write":
            raise AccessError(f"The token named {self.name!r} may only read. Use one that writes.")


class Tokens:
    """The token file. It is read for each call, so a change takes effect at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parsed: tuple[bytes | None, dict[str, Grant]] = (None, {})
        self._problem = ""
        self.grants()

    def grants(self) -> dict[str, Grant]:
        text = read_file(str(self._path), "--tokens")
        if text != (parsed := self._parsed)[0]:
            parsed = self._parsed = text, _parse(text, self._path)
        return parsed[1]

    def authenticate(self, header: str) -> Grant:
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise UnauthenticatedError("This server needs a token.")
        try:
            grants, self._problem = self.grants(), ""
        except UsageError as error:
            # The old grants may include a token that was being revoked, so do not use them.
            if self._problem != str(error):
                logger.error("%s All calls are refused until it is fixed.", error)
            self._problem = str(error)
            raise UnavailableError("The server cannot read its tokens. See its log.") from None
        if not (grant := grants.get(_hashed(token))):
            raise UnauthenticatedError("This server does not know the token, or has revoked it.")
        return grant


def token_id(header: str) -> str:
    """Identify the token in an authorization header. Calls without a token share one id."""
    return _hashed(header.partition(" ")[2])


def add_token(path: Path, name: str, prefixes: list[str], *, write: bool) -> str:
    token = f"wdcp_{secrets.token_urlsafe(32)}"
    grant = Grant(name, "write" if write else "read", tuple(prefixes), _hashed(token))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b", opener=lambda file, flags: os.open(file, flags, 0o640)) as file:
            file.seek(0)
            text = file.read()
            if text and any(one.name == name for one in _parse(text, path).values()):
                raise UsageError(f"{path} has a token named {name!r}. Choose another name.")
            start = _HEADING if not text else b"" if text.endswith(b"\n") else b"\n"
            file.write(start + msgspec.json.encode(grant) + b"\n")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return token


def _hashed(token: str) -> str:
    """Hash a token. It has 256 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


def _parse(text: bytes, path: Path) -> dict[str, Grant]:
    if not text:  # The file is briefly empty while an editor saves it.
        raise UsageError(f"{path} is empty. Add a token with `wdcp-token`.")
    grants: dict[str, Grant] = {}
    for number, line in enumerate(text.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if line.strip() and not line.lstrip().startswith(b"#"):
            try:
                grant = msgspec.json.decode(line, type=Grant)
            except (msgspec.DecodeError, ValueError):
                # The line is not quoted: someone may have pasted a token into it.
                raise UsageError(
                    f"Line {number} of {path} is not as `wdcp-token` writes them: a JSON object "
                    'of "name", "access" ("read" or "write"), "prefixes" and "sha256".'
                ) from None
            if grant.sha256 in grants:  # Deleting one of the two would not revoke it.
                raise UsageError(
                    f"Line {number} of {path} repeats the token named "
                    f"{grants[grant.sha256].name!r}. Keep one line for each token."
                )
            grants[grant.sha256] = grant
    return grants
