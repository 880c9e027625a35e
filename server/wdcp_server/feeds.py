"""Feeds: what the server keeps for the followers that want the same tensors of the same run.

A feed has no thread of its own. A follower's call brings it up to date, so it does no work while
nobody asks, and a save only wakes the calls that are waiting.
"""

import math
import threading
import time
from collections.abc import Callable
from functools import partial

from grpc import ServicerContext as Context

from wdcp.codec.workers import Workers
from wdcp.errors import UnavailableError
from wdcp.reader.following.mirror import Mirror
from wdcp.reader.following.replay import Replay
from wdcp.reader.following.source import Request, Status, Update
from wdcp.repository.client import Run
from wdcp.repository.interface import News, Push, Repository
from wdcp_server.cache.pool import CachePool
from wdcp_server.limits.spare_memory import Reservation, SpareMemory
from wdcp_server.logs import logger
from wdcp_server.metrics import Metrics

# A call ends after this long without news, so its token is checked again and its slot is shared.
_WAIT_SECONDS = 5.0
# How often the store is asked for commits that did not pass through this server.
_POLL_SECONDS = 0.5
_STORE_TIMEOUT = 30.0
_IDLE_SECONDS = 300.0
# Past either limit, a follower that is behind gets the whole tensors, which then cost it less.
_MAX_DIFFERENCES, _MAX_DIFFERENCES_SHARE = 8, 0.5
# What a feed counts for besides its tensors, which also limits the number of empty feeds.
_FEED_BYTES = 1 << 20


class Feed:
    """Holds the newest wanted tensors, and the last few pushes that led to them."""

    def __init__(
        self, run: Run, request: Request, workers: Workers, memory: SpareMemory, metrics: Metrics
    ) -> None:
        self._run, self._request, self._workers = run, request, workers
        self._memory, self._metrics = memory, metrics
        self._lock, self._committed = threading.Lock(), threading.Condition()
        # When the last look at the run began, and when this server last committed to it.
        self._poll_time = self._commit_time = -math.inf
        self._overhead = Reservation()
        memory.resize(self._overhead, _FEED_BYTES)
        self._clear()
        self.last_used = time.monotonic()

    def news(self, cursor: str, context: Context) -> News:
        """Return what takes a follower from `cursor` to the newest step. Wait briefly for one."""
        since = arrived = time.monotonic()
        while True:
            with self._lock:
                # Calls that queued behind one look at the run share the next.
                if self._poll_time < since:
                    self._poll()
                news, seen = self._news_after(cursor), self._poll_time
            self.last_used = time.monotonic()
            if news != News() or self.last_used > arrived + _WAIT_SECONDS:
                return news
            with self._committed:
                if self._commit_time < seen:
                    self._committed.wait(_POLL_SECONDS)
            if not context.is_active():
                return News()
            since = max(self._commit_time, time.monotonic() - _POLL_SECONDS)

    def note_commit(self) -> None:
        with self._committed:
            self._commit_time = time.monotonic()
            self._committed.notify_all()

    def close(self) -> None:
        """End the waits for the store. The repository is shared, and so stays open."""
        self._run.retrier.cancel()

    def _clear(self) -> None:
        reserve = partial(self._memory.resize, Reservation())
        self._source = Replay(
            self._run, self._request, self._workers, prefer_cache=True, reserve=reserve
        )
        self._mirror, self._mirrored = Mirror(self._workers), Reservation()
        self._status = Status.CURRENT
        # The pushes that lead to the mirror, oldest first, with the cursor that each builds on.
        self._differences: list[tuple[str, Push]] = []
        self._whole: Push | None = None

    def _poll(self) -> None:
        started = time.monotonic()
        try:
            found = self._source.poll(self._mirror.cursor)
            if not isinstance(found, Status):
                self._advance(found)
        except UnavailableError:
            raise
        except Exception:
            self._clear()
            raise
        self._status = found if isinstance(found, Status) else Status.CURRENT
        self._poll_time = started

    def _advance(self, update: Update) -> None:
        size = sum(piece.nbytes for piece, _ in update.arrays.values())
        parent, kept, self._whole = self._mirror.cursor, self._differences, None
        self._memory.resize(self._mirrored, size)
        if parent:
            kept.append((parent, self._encode("difference", self._mirror.difference, update)))
        self._mirror.copy(update)
        while len(kept) > 1 and (
            len(kept) > _MAX_DIFFERENCES
            or sum(push.nbytes for _, push in kept) > _MAX_DIFFERENCES_SHARE * size
        ):
            del kept[0]

    def _news_after(self, cursor: str) -> News:
        newest = self._mirror.update
        if self._status is Status.EMPTY:
            return News(empty=True)
        if not newest or newest.cursor == cursor:
            return News(finished=self._status is Status.FINISHED)
        # After a rollback a cursor comes twice, and the later place is nearer.
        places = {parent: at for at, (parent, _) in enumerate(self._differences)}
        if cursor in places:
            return News([push for _, push in self._differences[places[cursor] :]])
        self._whole = self._whole or self._encode("whole", self._mirror.whole, newest)
        return News([self._whole])

    def _encode(self, kind: str, encode: Callable[[Update], Push], update: Update) -> Push:
        # A push is seldom larger than its tensors.
        self._memory.resize(room := Reservation(), self._mirrored.nbytes)
        push = encode(update)
        self._memory.resize(room, 0)
        self._memory.count(push)
        self._metrics.pushes.labels(kind).inc()
        return push


class Feeds:
    """All of a server's feeds, within the memory that its cache leaves free."""

    def __init__(self, cache: CachePool, metrics: Metrics) -> None:
        self._memory, self._metrics = SpareMemory(cache), metrics
        metrics.feed_memory.set_function(lambda: self._memory.nbytes)
        # Uploads have other workers, and so never queue behind a follower's tasks.
        self._workers = Workers()
        self._feeds: dict[tuple[str, Request], Feed] = {}
        self._calls: set[Context] = set()
        self._lock, self._closed = threading.Lock(), False

    def join(self, run: str, repository: Repository, request: Request, context: Context) -> Feed:
        """Return the feed for a call, which is cancelled if the server stops."""
        with self._lock:
            if self._closed:
                raise UnavailableError("The server is stopping.")
            if not (feed := self._feeds.get((run, request))):
                handle = Run(repository, run, _STORE_TIMEOUT)
                feed = Feed(handle, request, self._workers, self._memory, self._metrics)
                self._feeds[run, request] = feed
            self._calls.add(context)
        if not context.add_callback(partial(self._calls.discard, context)):
            self._calls.discard(context)
        return feed

    def note_commit(self, run: str) -> None:
        for (name, _), feed in self._feeds.copy().items():
            if name == run:
                feed.note_commit()

    def evict(self) -> None:
        """Drop the idle feeds, or all of them if the cache needs their memory.

        Their followers call again, and each feed that still fits is then made anew.
        """
        since = time.monotonic() - _IDLE_SECONDS
        with self._lock:
            if self._feeds and self._memory.is_overdrawn():
                logger.warning("The cache needs the followers' memory. Raise --memory.")
                since = math.inf
            self._feeds = {key: one for key, one in self._feeds.items() if one.last_used > since}

    def close(self) -> None:
        """Cancel the followers' calls. They lose nothing by that, and could take long to end."""
        with self._lock:
            self._closed = True
        for context in self._calls.copy():
            context.cancel()
        for feed in self._feeds.values():
            feed.close()
