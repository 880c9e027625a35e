"""Ranks agreeing through a key-value store, so that no collective runs beside the training's."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol, Self, TypeVar

import msgspec
from msgspec import msgpack

from wdcp import errors
from wdcp.errors import UnavailableError, WdcpError
from wdcp.history.plan import describe_numbers
from wdcp.repository.retry import Retrier

M = TypeVar("M")
R = TypeVar("R")

_FAREWELL_SECONDS = 10.0
_ALL_RANKS = (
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


class _Note(msgspec.Struct, array_like=True):
    body: Any = None
    # The name of an error's class, and its message.
    failure: tuple[str, str] | None = None


class Coordinator:
    """`members` are the ranks' numbers in the whole job. The first of them leads."""

    # Set by `join`, which comes before any talk.
    retrier: Retrier

    def __init__(self, members: Sequence[int], rank: int, board: KVStore | None) -> None:
        self.members, self.rank, self.size = tuple(members), rank, len(members)
        self.session = ""
        self._board = board
        self._seen: dict[str, bytes] = {}

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def join(self, retrier: Retrier) -> None:
        """Begin a session. The store outlives restarts, so nothing already in it is believed."""
        self.retrier, self._seen = retrier, {}
        if self.leads:
            self.session = secrets.token_hex(8)
            self._welcome()
            return
        nonce = secrets.token_hex(8)
        self.post(f"hello/{self.rank}", nonce.encode())
        if not retrier.until(lambda: self.has(f"welcome/{nonce}")):
            raise self.absent([0])
        self.session = self.take(f"welcome/{nonce}").decode()
        self.post(f"{self.session}/joined/{self.rank}", b"joined")

    def leave(self) -> None:
        """The leader's process may host the store, so it lets the others finish reading first."""
        with suppress(WdcpError):
            if self.session and not self.leads:
                self.post(f"{self.session}/left/{self.rank}", b"left")
            elif self.session and self.size > 1 and not self.retrier.degraded:
                keys = [f"{self.session}/left/{rank}" for rank in range(1, self.size)]
                self.retrier.until(lambda: self.has(*keys), _FAREWELL_SECONDS)

    def round(self, name: str) -> "Exchange":
        return Exchange(self, f"{self.session}/{name}")

    def update(self, name: str, initial: M, change: Callable[[M], M]) -> M:
        """Change a value that all ranks share, atomically, and return it."""
        key = f"{self.session}/{name}"
        seen = self._seen.get(key, b"")
        while True:
            value = change(msgpack.decode(seen, type=type(initial)) if seen else initial)
            wanted = found = msgpack.encode(value)
            if self.size > 1:
                with self._reaching() as board:
                    found = board.compare_set(key, seen, wanted)
            seen = self._seen[key] = found
            if found == wanted:
                return value

    def post(self, key: str, value: bytes) -> None:
        with self._reaching() as board:
            board.set(key, value)

    def has(self, *keys: str) -> bool:
        with self._reaching() as board:
            return board.check(list(keys))

    def read(self, key: str) -> bytes:
        with self._reaching() as board:
            return board.get(key)

    def take(self, key: str) -> bytes:
        value = self.read(key)
        self.remove(key)
        return value

    def remove(self, key: str) -> None:
        with self._reaching() as board:
            board.delete_key(key)

    def absent(self, ranks: Sequence[int]) -> UnavailableError:
        self.retrier.degraded = True
        who = describe_numbers("rank", [self.members[rank] for rank in ranks])
        return UnavailableError(f"No word from {who} for {self.retrier.timeout:g} s. {_ALL_RANKS}")

    def _welcome(self) -> None:
        waiting, welcomed = list(range(1, self.size)), set()

        def all_joined() -> bool:
            for rank in list(waiting):
                if self.has(joined := f"{self.session}/joined/{rank}"):
                    self.remove(joined)
                    waiting.remove(rank)
                elif (
                    self.has(hello := f"hello/{rank}")
                    and (nonce := self.read(hello)) not in welcomed
                ):
                    self.post(f"welcome/{nonce.decode()}", self.session.encode())
                    welcomed.add(nonce)
            return not waiting

        if not self.retrier.until(all_joined):
            raise self.absent(waiting)

    @contextmanager
    def _reaching(self) -> Iterator[KVStore]:
        if not self._board:
            raise WdcpError("A team of one has nobody to write to.")
        try:
            yield self._board
        except RuntimeError as error:
            raise UnavailableError(
                f"Lost torch.distributed's store, so rank 0 or the launcher has died ({error})."
            ) from error


class Exchange:
    """Every rank says one thing, and the leader answers each. Leaving a `with` block by an
    exception tells the others why, so that they need not wait out the timeout."""

    def __init__(self, team: Coordinator, key: str) -> None:
        self._team, self._key, self._spoken = team, key, False

    def again(self) -> "Exchange":
        return Exchange(self._team, f"{self._key}+")

    def decide(
        self, message: M, judge: Callable[[list[M]], Sequence[R]], answer_type: type[R]
    ) -> R:
        """`judge` runs on the leader, and returns an answer for each rank. All raise its errors."""
        team, self._spoken = self._team, True
        if team.size == 1:
            return judge([message])[0]
        team.post(self._said(team.rank), msgpack.encode(_Note(None if team.leads else message)))
        if not team.leads:
            return _opened(self._await_answer(), answer_type)
        try:
            others = [_opened(note, type(message)) for note in self._collect()]
            answers = judge([message, *others])
        except BaseException as error:
            self._answer([_failure(error, "")] * team.size)
            raise
        self._answer([_Note(answer) for answer in answers])
        return answers[0]

    def withdraw(self, error: BaseException) -> None:
        team = self._team
        if self._spoken or team.size == 1:
            return
        self._spoken, note = True, _failure(error, f"Rank {team.members[team.rank]} failed: ")
        with suppress(WdcpError):
            if team.leads:
                self._answer([note] * team.size)
            else:
                team.post(self._said(team.rank), msgpack.encode(note))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error:
            self.withdraw(error)

    def _said(self, rank: int) -> str:
        return f"{self._key}/said/{rank}"

    def _silent(self) -> list[int]:
        return [rank for rank in range(self._team.size) if not self._team.has(self._said(rank))]

    def _collect(self) -> list[bytes]:
        team, notes = self._team, list[bytes]()

        def all_in() -> bool:
            while len(notes) + 1 < team.size and team.has(key := self._said(len(notes) + 1)):
                notes.append(team.read(key))
            return len(notes) + 1 == team.size

        if not team.retrier.until(all_in) and (silent := self._silent()):
            raise team.absent(silent)
        all_in()
        return notes

    def _answer(self, notes: Sequence[_Note]) -> None:
        for rank in range(1, self._team.size):
            self._team.post(f"{self._key}/answer/{rank}", msgpack.encode(notes[rank]))
        for rank in range(self._team.size):
            self._team.remove(self._said(rank))

    def _await_answer(self) -> bytes:
        team, key = self._team, f"{self._key}/answer/{self._team.rank}"
        if not team.retrier.until(lambda: team.has(key)):
            silent = self._silent()
            # If all have spoken, the leader may be sitting out an outage of its own.
            seconds = 0 if silent else 2 * team.retrier.timeout
            if not team.retrier.until(lambda: team.has(key), seconds):
                raise UnavailableError(f"{team.absent(silent or [0])} The leader may yet go ahead.")
        return team.take(key)


def _failure(error: BaseException, prefix: str) -> _Note:
    known = (kind for kind in type(error).__mro__ if getattr(errors, kind.__name__, None) is kind)
    kind = next(known, None)
    text = str(error) if kind else repr(error)
    return _Note(failure=((kind or WdcpError).__name__, prefix + text))


def _opened(data: bytes, kind: type[R]) -> R:
    note = msgpack.decode(data, type=_Note)
    if note.failure:
        raise getattr(errors, note.failure[0])(note.failure[1])
    return msgspec.convert(note.body, kind)
