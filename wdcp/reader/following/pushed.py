"""The source that follows a run by a server's pushes, and by replay if there are none."""

import logging

from wdcp.codec.workers import Workers
from wdcp.errors import DamagedError, LimitError
from wdcp.reader.following.mirror import Mirror
from wdcp.reader.following.replay import Replay
from wdcp.reader.following.source import Request, Status, Update
from wdcp.repository.client import Run
from wdcp.repository.interface import News

logger = logging.getLogger("wdcp")


class Pushed:
    """Asks a server for pushes. Once the server cannot push, this replays for good."""

    def __init__(self, run: Run, request: Request, workers: Workers) -> None:
        self._run, self._request, self._workers = run, request, workers
        self._mirror: Mirror | None = Mirror(workers)
        self._replay = Replay(run, request, workers)

    def poll(self, cursor: str) -> Update | Status:
        if self._mirror:
            try:
                if (news := self._ask(self._mirror)) is not None:
                    return self._apply(self._mirror, news, cursor)
            except (LimitError, DamagedError) as error:
                logger.warning("%s The follower reads the run's files instead.", error)
            self._mirror = None
        return self._replay.poll(cursor)

    def close(self) -> None:
        self._replay.close()

    def _ask(self, mirror: Mirror) -> News | None:
        request = self._request
        return self._run.follow(request.only, request.dtype, request.rank, mirror.cursor)

    def _apply(self, mirror: Mirror, news: News, cursor: str) -> Update | Status:
        had_tensors = bool(mirror.update)
        try:
            for push in news.pushes:
                mirror.apply(push)
        except DamagedError as error:
            problem = f"A push from {self._run.name} is damaged: {error}."
            if not had_tensors:
                raise DamagedError(problem) from None
            logger.warning("%s The follower asks for the whole tensors.", problem)
            self._mirror = Mirror(self._workers)
            return Status.CURRENT
        if mirror.update and mirror.cursor != cursor:
            return mirror.update
        return Status.EMPTY if news.empty else Status.FINISHED if news.finished else Status.CURRENT
