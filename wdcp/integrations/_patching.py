"""Running our code where a framework has no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send calls of one object's method to `wrapper`, which gets the method and its arguments."""
    own = vars(owner).get(method)
    setattr(owner, method, partial(wrapper, getattr(owner, method)))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, method)
        else:
            setattr(owner, method, own)


def missing(owner: Any, *paths: str) -> list[str]:
    """Return those of these dotted attribute paths that `owner` does not have.

    Assigning to an attribute that an upgrade has renamed would succeed silently, so an integration
    checks every private name that it relies on before it trains.
    """

    def exists(path: str) -> bool:
        found = owner
        for name in path.split("."):
            if not hasattr(found, name):
                return False
            found = getattr(found, name)
        return True

    return [path for path in paths if not exists(path)]
