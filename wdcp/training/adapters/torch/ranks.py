"""Finding the ranks that torch.distributed has started."""

import zlib
from typing import Any

import torch.distributed as dist

from wdcp.errors import UsageError
from wdcp.training.adapters.torch.distributed import is_running
from wdcp.training.distributed.coordinator import Coordinator


def coordinator(group: Any) -> Coordinator | None:
    if not is_running():
        return None
    if group == "local":
        return Coordinator([dist.get_rank()])
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            'group must be "local", (rank, size, address) or a process group with this rank, '
            f"not {group!r}."
        )
    members = dist.get_process_group_ranks(group or dist.GroupMember.WORLD)
    prefix = f"wdcp/{zlib.crc32(repr(members).encode())}"
    store: Any = dist.distributed_c10d._get_default_store()
    # A connection of our own is not held up when training blocks on the store.
    own: Any = dist.PrefixStore(prefix, store.clone() if hasattr(store, "clone") else store)
    return Coordinator(members, members.index(dist.get_rank()), own)
