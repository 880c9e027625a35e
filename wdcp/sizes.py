"""Parses the sizes, counts and durations that people type in flags and settings."""

import re
from decimal import Decimal

from wdcp.errors import UsageError

_NUMBER = r"(?:[0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?"
_SECONDS = {
    unit: seconds
    for units, seconds in {
        "ms msec msecs millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 7 * 86400,
    }.items()
    for unit in units.split()
}


def parse_size(flag: str, text: str, *, least: int = 0) -> int:
    """Parse a size such as 8GiB, 8Gi, 8.5GB or a plain number of bytes."""
    if match := re.fullmatch(rf"({_NUMBER})\s*(?:([kmgtp])(i?))?(?:b|bytes?)?", _plain(text)):
        number, prefix, binary = match.groups()
        size = int(float(number) * (1024 if binary else 1000) ** " kmgtp".index(prefix or " "))
        if size >= least:
            return size
    raise _refusal(flag, "a size such as 5GB or 500MiB", text)


def parse_count(name: str, text: str) -> int:
    """Parse a whole number such as 5000, 5,000, 5k or 5e3."""
    plain = _plain(text).removeprefix("+")
    if re.fullmatch(r"[0-9]{1,19}|[0-9]{1,3}(,[0-9]{3}){1,6}", plain):
        return int(plain.replace(",", ""))
    # A point with no exponent or suffix is refused: 5.000 is five thousand in many countries.
    if (match := re.fullmatch(rf"({_NUMBER})\s*([km]?)", plain)) and re.search("[ekm]", plain):
        number = Decimal(match[1]) * 1000 ** " km".index(match[2] or " ")
        if number == int(number):
            return int(number)
    raise UsageError(f"{name} takes a whole number such as 5000 or 5k, not {text!r}.")


def parse_duration(name: str, text: str) -> float:
    """Parse a duration such as 30s, 10 min, 1h30m or a plain number of seconds, into seconds."""
    plain = _plain(text)
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    term = rf"({_NUMBER})\s*({'|'.join(_SECONDS)})(?![a-z])\s*"
    if re.fullmatch(f"(?:{term})+", plain):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(term, plain))
    raise _refusal(name, "a duration such as 30s, 10m or 1h30m", text)


def _refusal(name: str, wanted: str, text: str) -> UsageError:
    hint = " A comma could be a decimal point or group digits, so write the number without one."
    return UsageError(f"{name} takes {wanted}, not {text!r}.{hint if ',' in text else ''}")


def _plain(text: str) -> str:
    """Drop the case, the surrounding spaces, and the underscores that group digits."""
    return re.sub(r"(?<=[0-9])_(?=[0-9])", "", text.strip().lower())
