"""The runs that this server is staging, from their first call until their writer is done."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from wdcp.errors import WdcpError
from wdcp.repository.tasks import Task
from wdcp.staging.folder import Folder
from wdcp.staging.repository import StagedRepository
from wdcp_server.cache.repository import CachedRepository
from wdcp_server.logs import logger

# A trainer that has been silent for this long has probably died for good. If it has not, its
# further saves go straight to the store.
_ABANDONED_SECONDS = 3600.0
_UNUSED_SECONDS = 60.0


@dataclass
class StagedRun:
    staged: StagedRepository
    # The same repository, behind the server's cache.
    cached: CachedRepository
    last_used: float = 0.0


class StagedRuns:
    def __init__(self, folder: str, store_root: str, open_run: Callable[[str], StagedRun]) -> None:
        self._folder, self._prefix, self._open = folder, f"{store_root}/", open_run
        self._runs: dict[str, StagedRun] = {}
        self._lock = threading.Lock()

    def get(self, name: str) -> StagedRun:
        with self._lock:
            run = self._runs.get(name) or self._runs.setdefault(name, self._open(name))
            run.last_used = time.monotonic()
            return run

    def all(self) -> dict[str, StagedRepository]:
        return {name: run.staged for name, run in self._runs.copy().items()}

    def forward_leftovers(self) -> None:
        """Forward what was staged before a restart, even if its trainer never comes back."""
        for identity in Folder.identities_in(self._folder):
            if identity.startswith(self._prefix):
                try:
                    self.get(identity.removeprefix(self._prefix)).staged.forward_leftovers()
                except WdcpError as error:
                    logger.warning(
                        "The staged steps of %r wait for its trainer. %s", identity, error
                    )

    def let_go_of_idle(self) -> None:
        for name, run in self._runs.copy().items():
            limit = _ABANDONED_SECONDS if run.staged.newest else _UNUSED_SECONDS
            with self._lock:
                if time.monotonic() - run.last_used > limit and not run.staged.is_forwarding:
                    Task(self._runs.pop(name).staged.close, "wdcp-close")

    def drain(self, seconds: float) -> None:
        """Forward all staged steps, for up to `seconds`. The rest wait for the next start."""
        deadline = time.monotonic() + seconds
        tasks = [Task(partial(_drain, staged), "wdcp-drain") for staged in self.all().values()]
        if not all(task.ends_within(max(deadline - time.monotonic(), 0)) for task in tasks):
            logger.warning(
                "Some steps are only in %s, until the server starts again.", self._folder
            )


def _drain(staged: StagedRepository) -> None:
    with suppress(WdcpError):
        staged.drain()
