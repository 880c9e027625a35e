"""Connecting ranks that torch.distributed did not start, given a rank, a size and an address.

Rank 0 serves one of torch's `TCPStore`s at the address, and every rank connects to it. No process
group is started. The store lasts until rank 0 exits, so all of a job's `Checkpointer`s can use it.
"""

import ctypes
import errno
import ipaddress
import logging
import os
import secrets
import socket
import time
from datetime import timedelta
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

from wdcp.errors import UnavailableError, UsageError
from wdcp.repository.tasks import Task
from wdcp.training.distributed.coordinator import Coordinator, KVStore

# After a restart, the old rank 0 may take this long to exit and give up its port.
_GRACE_SECONDS = 10.0
_CONNECT_SECONDS, _PAUSE_SECONDS = 5.0, 0.2
# With the process id, this tells processes apart, even on different machines.
_NONCE = secrets.token_hex(8)

logger = logging.getLogger("wdcp")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Rendezvous(NamedTuple):
    """This process's rank, the number of ranks, and where rank 0 listens."""

    rank: int
    size: int
    address: Address

    def coordinator(self, timeout: float) -> Coordinator:
        """Connect to rank 0, and wait up to `timeout` for it to start."""
        if self.size == 1:
            return Coordinator()
        _torch_distributed()  # The import is slow, and must not count against the timeout.
        return Coordinator(range(self.size), self.rank, self._keep_connecting(timeout))

    def _keep_connecting(self, timeout: float) -> KVStore:
        start, warned = time.monotonic(), False
        while True:
            # If another program has the port and never answers, torch waits for ever.
            attempt = Task(partial(self._connect, timeout), "wdcp-connect")
            if not attempt.ends_within(max(start + timeout - time.monotonic(), _CONNECT_SECONDS)):
                raise self._unreachable(timeout, "no answer")
            waited = time.monotonic() - start
            try:
                return attempt.result()
            except UsageError:
                if waited >= min(timeout, _GRACE_SECONDS):
                    raise
            except (OSError, RuntimeError) as error:
                reason = str(error).partition("\n")[0]  # torch adds a native stack trace.
                if waited >= timeout:
                    raise self._unreachable(timeout, reason) from error
                if waited >= _GRACE_SECONDS and not warned:
                    logger.warning(
                        "Cannot reach rank 0 at %s yet (%s). Waiting up to %g s.",
                        *(self.address, reason, timeout),
                    )
                    warned = True
            time.sleep(_PAUSE_SECONDS)

    def _connect(self, timeout: float) -> KVStore:
        dist = _torch_distributed()
        if self.rank == 0:
            _serve(self.address, os.getpid())
        # torch would wait for the port to open too, but it logs errors and cannot be interrupted.
        with socket.create_connection(self.address, _CONNECT_SECONDS) as probe:
            host = probe.getpeername()[0]
        client = dist.TCPStore(host, self.address.port, timeout=timedelta(seconds=_CONNECT_SECONDS))
        client.set_timeout(timedelta(seconds=timeout))
        store: KVStore = dist.PrefixStore("wdcp", client)
        self._claim_rank(store)
        return store

    def _claim_rank(self, store: KVStore) -> None:
        """Check that all ranks give the same size, and that no other process has this rank."""
        if (size := int(store.compare_set("size", b"", str(self.size).encode()))) != self.size:
            raise UsageError(
                f"Rank {self.rank} was given a size of {self.size}, but another rank at "
                f"{self.address} was given {size}. Give all ranks the same size, and each job "
                "its own port."
            )
        process = f"{_NONCE}/{os.getpid()}".encode()
        if store.compare_set(f"rank/{self.rank}", b"", process) != process:
            raise UsageError(
                f"Another process has already joined {self.address} as rank {self.rank}. Give "
                "each process its own rank, and each job its own port. After a crash, restart "
                "all the ranks, including rank 0."
            )

    def _unreachable(self, timeout: float, reason: str) -> UnavailableError:
        return UnavailableError(
            f"Could not reach rank 0 at {self.address} for {timeout:g} s ({reason}). Check that "
            "rank 0 is running there, that all ranks are given this address, and that no firewall "
            "or other program has the port."
        )


def interface_for(host: str, resolved: str, own_name: str) -> str:
    """Return the IP address to listen on, or "" for all, given what `host` resolves to here.

    Debian resolves a machine's own name to a loopback address, which other machines cannot reach.
    """
    is_own_name = host.partition(".")[0] == own_name.lower().partition(".")[0] != "localhost"
    return "" if is_own_name and ipaddress.ip_address(resolved).is_loopback else resolved


@cache
def _serve(address: Address, _pid: int) -> None:
    """Start the store, once in each process."""
    listener = _listen(address)
    server = _torch_distributed().TCPStore(
        *address,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.fileno(),
        use_libuv=False,  # In older versions of torch, libuv cannot take over a socket.
    )
    # Neither is ever freed: a forked child that freed the server would stop the parent's.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((listener, server)))
    # A loader's worker can outlive a killed rank, and must not keep the port from its successor.
    os.register_at_fork(after_in_child=listener.close)


def _listen(address: Address) -> socket.socket:
    """Open the port ourselves, because torch would listen on every interface."""
    errors: list[OSError] = []
    # Sorting puts IPv4 first, which other machines are the most likely to have.
    for family, *_, found in sorted(socket.getaddrinfo(*address, type=socket.SOCK_STREAM)):
        where = (interface_for(address.host, str(found[0]), socket.gethostname()), *found[1:])
        try:
            return socket.create_server(where, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise UsageError(
                    f"Rank 0 cannot listen at {address}, because the port is in use. Choose a "
                    "free port, and check that only one process is given rank 0."
                ) from error
            errors.append(error)
    raise UsageError(
        f"Rank 0 cannot listen at {address} ({errors[0]}). Give the address of the "
        "machine that rank 0 runs on, and a port above 1023."
    )


def _torch_distributed() -> ModuleType:
    try:
        import torch.distributed
    except ImportError as error:
        raise UsageError(
            f"Ranks save together through a key-value store that comes with torch ({error}). "
            "Install wdcp with its `torch` extra. A CPU build of torch is enough."
        ) from error
    return torch.distributed
