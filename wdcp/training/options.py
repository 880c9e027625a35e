"""Validating the arguments of public calls, before anything is done with them."""

import math
import operator
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from wdcp.errors import UsageError
from wdcp.format import limits, tree
from wdcp.format.catalog import Settings
from wdcp.history.changes import with_overrides
from wdcp.repository.redaction import safe_url
from wdcp.repository.stores import local_path
from wdcp.sizes import parse_duration
from wdcp.training.distributed.rendezvous import Address, Rendezvous

_RENDEZVOUS_PORT = 7410


def as_step(value: Any, name: str = "A step", least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if isinstance(value, bool) or not least <= number <= limits.MAX_STEP:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return number


def as_interval(every: Any) -> int | timedelta | None:
    """Return the steps or the time between saves, or None for "auto"."""
    with suppress(UsageError, OverflowError):
        if not isinstance(every, str | timedelta):
            return as_step(every, least=1)
        if every == "auto":
            return None
        # Text needs a unit, because "100" could mean steps as well as seconds.
        if isinstance(every, str) and every.rstrip()[-1:].isalpha():
            every = timedelta(seconds=parse_duration("every", every))
        if isinstance(every, timedelta) and every > timedelta():
            return every
    raise UsageError(
        'every, unless "auto", must be a whole number from 1 up or a duration such as "10m", '
        f"not {every!r}."
    )


def as_fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise UsageError(
            f"{name} must be a share above 0 and up to 1, such as 0.05, not {value!r}."
        )
    return float(value)


def as_timeout(value: Any) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"timeout must be a positive number of seconds, not {value!r}.")
    return value


def as_tolerance(value: Any) -> float:
    if value is None:
        return 0.0
    most = limits.MAX_TOLERANCE
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not value <= most:
        raise UsageError(
            f"tolerance must be a number up to {most}, such as 0.25, or 0 for exact "
            f"checkpoints, not {value!r}."
        )
    return float(value)


def check_choice(name: str, value: Any, *choices: object) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def as_settings(**options: Any) -> dict[str, Any]:
    """Return the run settings that are not None, after checking them."""
    given = {name: value for name, value in options.items() if value is not None}
    checked = with_overrides(Settings(), given)
    return {name: getattr(checked, name) for name in given}


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or len(metrics) > limits.MAX_METRICS:
        raise UsageError(f"Metrics must be a dict of up to {limits.MAX_METRICS} named numbers.")
    return {_metric_name(name): _number(name, value) for name, value in metrics.items()}


def merge_metrics(old: Mapping[str, float], new: Mapping[str, Any] | None) -> dict[str, float]:
    return as_metrics({**old, **as_metrics(new)})


def numeric_metrics(logs: Mapping[str, Any]) -> dict[str, float]:
    """Return those of a framework's logs that can be metrics: single numbers with plain names."""
    metrics: dict[str, float] = {}
    for name, value in logs.items():
        if len(metrics) < limits.MAX_METRICS:
            with suppress(UsageError):
                metrics |= as_metrics({name: value})
    return metrics


def _metric_name(name: Any) -> str:
    if type(name) is not str or len(name) > limits.MAX_NAME_LENGTH or tree.dotted((name,)) != name:
        raise UsageError(f"A metric's name must be short, plain text, and not {name!r}.")
    return name


def _number(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise UsageError(f"The metric {name!r} must be one number, not {value!r}.")


def as_staging_folder(staging: Any, url: Any) -> str | None:
    if staging is None:
        return None
    text = os.fsdecode(staging) if isinstance(staging, str | os.PathLike) else ""
    if not (folder := text.strip() and local_path(text)):
        raise UsageError(
            f'staging must be a folder on this machine, such as "/dev/shm/wdcp", not '
            f"{safe_url(repr(staging))}."
        )
    run = local_path(os.fsdecode(url)) if isinstance(url, str | os.PathLike) else None
    if run and Path(folder).resolve().is_relative_to(Path(run).resolve()):
        raise UsageError(f"staging must be a folder outside the run, and {text} is within it.")
    return folder


def as_group(group: Any) -> Any:
    """Return `(rank, size, address)` as a `Rendezvous`, and any other kind of group as it is."""
    if not isinstance(group, tuple | list):
        return group
    if len(group) != 3:
        raise UsageError(
            f'group must be (rank, size, address), such as (0, 2, "node0:{_RENDEZVOUS_PORT}"), '
            f"not {safe_url(repr(group))}."
        )
    rank, size = as_step(group[0], "A group's rank"), as_step(group[1], "A group's size", least=1)
    if rank >= size:
        raise UsageError(
            f"A group of size {size} has no rank {rank}. Ranks count from 0, and the order is "
            "group=(rank, size, address)."
        )
    return Rendezvous(rank, size, as_address(group[2]))


def as_address(value: Any) -> Address:
    """Parse a host with an optional port and an optional "tcp://"."""
    text = value.strip().lower() if isinstance(value, str) else ""
    text = text.removeprefix("tcp://").removesuffix("/")
    if text.count(":") > 1 and "[" not in text:
        text = f"[{text}]"  # An IPv6 address without brackets has no port.
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        host, port = parts.hostname or "", _RENDEZVOUS_PORT if parts.port is None else parts.port
        host.encode("idna")  # A socket would raise this for an empty or overlong label.
        if port and host and not host.isdecimal() and not re.search(r"[\s,/@?#]", text):
            return Address(host, port)
    raise UsageError(
        f"A group's address must be the host of rank 0 and a free port, such as "
        f'"node0:{_RENDEZVOUS_PORT}", not {safe_url(repr(value))}.'
    )
