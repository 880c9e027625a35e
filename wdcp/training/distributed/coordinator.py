"""Messages between ranks. They go through a key-value store, because a collective on a
background thread could interleave with the training's own."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol, Self, TypeVar

import msgspec
from msgspec import msgpack

from wdcp import errors
from wdcp.errors import UnavailableError, WdcpError
from wdcp.history.plan import describe_numbers
from wdcp.repository.retry import Retrier

T = TypeVar("T")

_LEAVE_SECONDS = 10.0
_SAME_CALLS = (
    "If it has not died: every rank must make the same calls to resume() and save(), and a "
    'script that saves on one rank only must pass group="local".'
)


class KVStore(Protocol):
    """The part of `torch.distributed.Store` that never blocks on another rank."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...

    def check(self, keys: list[str], /) -> bool: ...

    def compare_set(self, key: str, expected: bytes, desired: bytes, /) -> bytes: ...

    def delete_key(self, key: str, /) -> bool: ...


class Coordinator:
    """One rank's link to the others that save with it. The default is a single process.

    `members` are the ranks' numbers in the whole job, and `rank` is a position among them. The
    first member is the leader.
    """

    # Set by `join`, which comes before any message.
    retrier: Retrier

    def __init__(
        self, members: Sequence[int] = (0,), rank: int = 0, store: KVStore | None = None
    ) -> None:
        self.members, self.rank, self.size = tuple(members), rank, len(members)
        self.global_rank, self.is_leader = self.members[rank], rank == 0
        self.session, self.store = "", store
        self._uses: Counter[str] = Counter()
        self._last_seen: dict[str, bytes] = {}
        # A rank that is known to have died. Once this is set, waits for other ranks fail at once.
        self.dead_rank: int | None = None
        self._has_timed_out = False

    def join(self, retrier: Retrier) -> None:
        """Begin a session, under a new name that all ranks learn from the leader.

        The store outlives restarts, so the handshake uses nonces and trusts no older key.
        """
        self.retrier, self._uses, self._last_seen = retrier, Counter(), {}
        self._has_timed_out = False
        if self.is_leader:
            self.session = secrets.token_hex(8)
            self._welcome_others()
            return
        nonce = secrets.token_hex(8)
        self.put(f"hello/{self.rank}", nonce.encode())
        if not self.until(lambda: self.has(f"welcome/{nonce}")):
            raise self.timed_out([0])
        self.session = self.pop(f"welcome/{nonce}").decode()
        self.put(f"{self.session}/joined/{self.rank}", b"joined")

    def leave(self) -> None:
        """End the session. The leader waits for the others, since it may be hosting the store."""
        if not self.session or self.size == 1:
            return
        with suppress(WdcpError):
            if not self.is_leader:
                self.put(f"{self.session}/left/{self.rank}", b"left")
            elif not (self._has_timed_out or self.retrier.degraded):
                keys = [f"{self.session}/left/{rank}" for rank in range(1, self.size)]
                self.until(lambda: self.has(*keys), _LEAVE_SECONDS)

    def new_key(self, purpose: str) -> str:
        """Return an unused key, which is the same on all ranks that make the same calls."""
        self._uses[purpose] += 1
        return f"{self.session}/{purpose}{self._uses[purpose]}"

    def exchange(self, purpose: str) -> "Exchange":
        return Exchange(self, self.new_key(purpose), self._uses[purpose])

    def update(self, key: str, initial: T, change: Callable[[T], T]) -> T:
        """Change a value that all ranks share, by compare-and-set, and return the new value."""
        seen = self._last_seen.get(key, b"")
        while True:
            value = change(msgpack.decode(seen, type=type(initial)) if seen else initial)
            wanted = found = msgpack.encode(value)
            if self.size > 1:
                with self._connected() as store:
                    found = store.compare_set(key, seen, wanted)
            seen = self._last_seen[key] = found
            if found == wanted:
                return value

    def until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        """Wait for other ranks. Return False after `seconds`, or else after the timeout."""

        def holds() -> bool:
            if not (held := condition()) and self.dead_rank is not None:
                raise UnavailableError(f"Rank {self.members[self.dead_rank]} has died.")
            return held

        return self.retrier.until(holds, seconds)

    def put(self, key: str, value: bytes) -> None:
        with self._connected() as store:
            store.set(key, value)

    def has(self, *keys: str) -> bool:
        with self._connected() as store:
            return store.check(list(keys))

    def get(self, key: str) -> bytes:
        with self._connected() as store:
            return store.get(key)

    def delete(self, key: str) -> None:
        with self._connected() as store:
            store.delete_key(key)

    def pop(self, key: str) -> bytes:
        value = self.get(key)
        self.delete(key)
        return value

    def timed_out(self, ranks: Sequence[int]) -> UnavailableError:
        """Return the error for ranks that have not answered."""
        self._has_timed_out = True
        who = describe_numbers("rank", [self.members[rank] for rank in ranks])
        return UnavailableError(f"No word from {who} for {self.retrier.timeout:g} s. {_SAME_CALLS}")

    def _welcome_others(self) -> None:
        waiting, welcomed = list(range(1, self.size)), set()

        def all_joined() -> bool:
            for rank in list(waiting):
                joined, hello = f"{self.session}/joined/{rank}", f"hello/{rank}"
                if self.has(joined):
                    self.delete(joined)
                    waiting.remove(rank)
                elif self.has(hello) and (nonce := self.get(hello)) not in welcomed:
                    self.put(f"welcome/{nonce.decode()}", self.session.encode())
                    welcomed.add(nonce)
            return not waiting

        if not self.until(all_joined):
            raise self.timed_out(waiting)

    @contextmanager
    def _connected(self) -> Iterator[KVStore]:
        if not self.store:
            raise WdcpError("A single process has no other ranks to write to.")
        try:
            yield self.store
        except RuntimeError as error:
            raise UnavailableError(
                f"Lost the ranks' key-value store, so rank 0 or the launcher has died ({error})."
            ) from error


class Exchange:
    """Rounds of messages: all ranks call `gather`, and then all call `scatter` or `broadcast`.

    An exception that leaves a `with` block aborts the round. The other ranks then raise it too,
    and need not wait for the timeout. `number` counts the session's exchanges for one purpose.
    """

    def __init__(self, coordinator: Coordinator, key: str, number: int) -> None:
        self.number, self._ranks, self._key = number, coordinator, key
        self._round, self._gathered = 0, False
        # The last error that the other ranks already know of.
        self._shared_error: BaseException | None = None

    def gather(self, message: T, kind: Any) -> list[T]:
        """Send a message to the leader. Return every rank's on the leader, and none elsewhere."""
        ranks, self._gathered = self._ranks, True
        if ranks.size == 1:
            return [message]
        # The leader's own key only shows the others that it has arrived.
        ranks.put(self._message_key(ranks.rank), _encode(None if ranks.is_leader else message))
        if not ranks.is_leader:
            return []
        return [message, *(_decode(data, kind) for data in self._collect_messages())]

    def scatter(self, answers: Sequence[T], kind: Any) -> T:
        """Give each rank its answer. Only the leader's `answers` are used."""
        if self._ranks.is_leader:
            self._answer([_encode(answer) for answer in answers[1:]])
            answer = answers[0]
        else:
            answer = _decode(self._await_answer(), kind)
        self._round, self._gathered = self._round + 1, False
        return answer

    def broadcast(self, answer: T, kind: Any) -> T:
        """Give all ranks the leader's answer."""
        return self.scatter([answer] * self._ranks.size, kind)

    def is_skipped(self, *, by_this_rank: bool) -> bool:
        """Return whether any rank has chosen to skip this exchange, or a later one."""
        own = self.number if by_this_rank else 0
        key = f"{self._ranks.session}/skipped"
        return self._ranks.update(key, 0, lambda newest: max(newest, own)) >= self.number

    def abort(self, error: BaseException) -> None:
        """End this round, and make the other ranks raise `error`."""
        ranks = self._ranks
        if ranks.size == 1 or error is self._shared_error:
            return
        prefix = "" if self._gathered else f"Rank {ranks.global_rank} failed: "
        with suppress(WdcpError):
            if ranks.is_leader:
                self._answer([_encode_error(error, prefix)] * (ranks.size - 1))
            elif not self._gathered:
                ranks.put(self._message_key(ranks.rank), _encode_error(error, prefix))
        self._round, self._gathered, self._shared_error = self._round + 1, False, error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error:
            self.abort(error)

    def _message_key(self, rank: int) -> str:
        return f"{self._key}/{self._round}/message/{rank}"

    def _answer_key(self, rank: int) -> str:
        return f"{self._key}/{self._round}/answer/{rank}"

    def _silent_ranks(self) -> list[int]:
        ranks = self._ranks
        return [rank for rank in range(ranks.size) if not ranks.has(self._message_key(rank))]

    def _collect_messages(self) -> list[bytes]:
        ranks, found = self._ranks, list[bytes]()

        def all_found() -> bool:
            while len(found) + 1 < ranks.size and ranks.has(
                key := self._message_key(len(found) + 1)
            ):
                found.append(ranks.get(key))
            return len(found) + 1 == ranks.size

        if not ranks.until(all_found) and (silent := self._silent_ranks()):
            raise ranks.timed_out(silent)
        all_found()
        return found

    def _answer(self, answers: Sequence[bytes]) -> None:
        for rank, answer in enumerate(answers, start=1):
            self._ranks.put(self._answer_key(rank), answer)
        for rank in range(self._ranks.size) if answers else ():
            self._ranks.delete(self._message_key(rank))

    def _await_answer(self) -> bytes:
        ranks, key = self._ranks, self._answer_key(self._ranks.rank)
        if not ranks.until(lambda: ranks.has(key)):
            silent = self._silent_ranks()
            # If every rank has sent its message, the leader may be waiting out a storage outage.
            seconds = 0 if silent else 2 * ranks.retrier.timeout
            if not ranks.until(lambda: ranks.has(key), seconds):
                error = ranks.timed_out(silent or [0])
                raise UnavailableError(f"{error} The leader may yet go ahead.")
        return ranks.pop(key)


def _encode(message: object) -> bytes:
    return msgpack.encode((None, message))


def _encode_error(error: BaseException, prefix: str) -> bytes:
    """Encode an error as the name of its nearest wdcp class, and its message."""
    ours = (kind for kind in type(error).__mro__ if getattr(errors, kind.__name__, None) is kind)
    kind = next(ours, None)
    return msgpack.encode(((kind or WdcpError).__name__, prefix + (str if kind else repr)(error)))


def _decode(data: bytes, kind: type[T]) -> T:
    error, body = msgpack.decode(data, type=tuple[str | None, Any])
    if error:
        raise getattr(errors, error)(body)
    return msgspec.convert(body, kind)
