"""Finding the processes that `jax.distributed` has started, and using its key-value store."""

import sys
from typing import Any

import jax

from wdcp.errors import UsageError
from wdcp.training.distributed.coordinator import Coordinator

_PREFIX = "wdcp/"
_VERSIONS_KEPT = 8


def coordinator(group: Any) -> Coordinator | None:
    # JAX has no public name for its client. This also runs in jobs that have merely imported JAX.
    service = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if not (client := getattr(service, "client", None)):
        return None
    if group == "local":
        return Coordinator([jax.process_index()])
    if group is not None:
        raise UsageError(f'Under jax.distributed, group must be "local" or None, not {group!r}.')
    return Coordinator(range(jax.process_count()), jax.process_index(), Store(client))


class Store:
    """JAX's coordination service, as a `KVStore`."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def set(self, key: str, value: bytes, /) -> None:
        self._client.key_value_set_bytes(_PREFIX + key, value, allow_overwrite=True)

    def get(self, key: str, /) -> bytes:
        return bytes(self._client.key_value_try_get_bytes(_PREFIX + key))

    def check(self, keys: list[str], /) -> bool:
        try:
            for key in keys:
                self.get(key)
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return False
        return True

    def delete_key(self, key: str, /) -> bool:
        self._client.key_value_delete(_PREFIX + key)
        return True

    def compare_set(self, key: str, expected: bytes, desired: bytes, /) -> bytes:
        """The service can only refuse to overwrite, so each value is a new, numbered key."""
        number, value = self._newest(key)
        if value != expected or value == desired:
            return value
        own = number + 1
        self.delete_key(f"{key}/{own - _VERSIONS_KEPT}")
        try:
            self._client.key_value_set_bytes(f"{_PREFIX}{key}/{own}", desired)
        except RuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
            return self._newest(key)[1]
        number, value = self._newest(key)
        if number < own + _VERSIONS_KEPT - 1:
            return desired
        # This process was paused for so long that its number may have been used and deleted.
        self.delete_key(f"{key}/{own}")
        return value

    def _newest(self, key: str) -> tuple[int, bytes]:
        listed = self._client.key_value_dir_get_bytes(f"{_PREFIX}{key}/")
        versions = ((int(name.rpartition("/")[2]), bytes(value)) for name, value in listed)
        return max(versions, default=(0, b""))
