"""Converts changes, heads and errors to and from gRPC messages, for client and server."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Any

import grpc
import msgspec

from wdcp import errors
from wdcp.format.catalog import read_catalog, seal_catalog
from wdcp.format.names import SaveId
from wdcp.format.records import unpack
from wdcp.history.changes import Change, Claim, Finish, Forward, Pin, Rollback, Save, Trim
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.interface import Durable, Found, Head, News, Push, RunSummary
from wdcp.repository.progress import slices

NAMES_PER_MESSAGE = 4096
KEEPALIVE_MS = 10_000
ERROR_KEY, PROTOCOL_KEY, TOKEN_KEY = "wdcp-error", "wdcp-protocol", "authorization"
HEARTBEAT_KEY, STAGING_KEY = "wdcp-heartbeats", "wdcp-staging"
# Increase this only for a change that an older peer would misunderstand.
PROTOCOL = "1"

STATUS_CODES: dict[type[errors.WdcpError], grpc.StatusCode] = {
    errors.UsageError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotARunError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.MissingStepError: grpc.StatusCode.NOT_FOUND,
    errors.MismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.ConflictError: grpc.StatusCode.ABORTED,
    errors.BaseRequiredError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.DamagedError: grpc.StatusCode.DATA_LOSS,
    errors.VersionError: grpc.StatusCode.UNIMPLEMENTED,
    errors.StorageError: grpc.StatusCode.PERMISSION_DENIED,
    errors.AccessError: grpc.StatusCode.PERMISSION_DENIED,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}


def head_to_replies(head: Head) -> Iterator[pb.HeadReply]:
    yield pb.HeadReply(damaged=head.damaged)
    for data in slices(seal_catalog(head.catalog)):
        yield pb.HeadReply(commit=data)


def head_from_replies(stream: Iterable[pb.HeadReply]) -> Head:
    replies = list(stream)
    damaged = {path: why for reply in replies for path, why in reply.damaged.items()}
    return Head(read_catalog(b"".join(reply.commit for reply in replies)), damaged)


def durable_to_reply(durable: Durable) -> pb.HeadReply:
    return pb.HeadReply(durable=durable._asdict())


def durable_from_replies(replies: Iterable[pb.HeadReply]) -> Durable | None:
    for found in (reply.durable for reply in replies if reply.HasField("durable")):
        return Durable(found.id, found.step if found.HasField("step") else None, found.delay)
    return None


def news_to_replies(news: News) -> Iterator[pb.FollowReply]:
    for push in news.pushes:
        yield from (pb.FollowReply(header=header) for header in slices(push.header))
        yield from (pb.FollowReply(data=data) for data in slices(push.data))
        yield pb.FollowReply(end=True)
    if news.empty or news.finished:
        yield pb.FollowReply(empty=news.empty, finished=news.finished)


def news_from_replies(replies: Iterable[pb.FollowReply]) -> News:
    pushes, header, data = [], bytearray(), bytearray()
    empty = finished = False
    for reply in replies:
        header += reply.header
        data += reply.data
        empty, finished = empty or reply.empty, finished or reply.finished
        if reply.end:
            pushes.append(Push(bytes(header), data))
            header, data = bytearray(), bytearray()
    return News(pushes, empty, finished)


def found_to_reply(found: Found) -> pb.SearchReply:
    return pb.SearchReply(runs=map(asdict, found.runs), unsearched=found.unsearched)


def found_from_reply(reply: pb.SearchReply) -> Found:
    names = [field.name for field in fields(RunSummary)]
    runs = [RunSummary(*(getattr(run, name) for name in names)) for run in reply.runs]
    return Found(runs, reply.unsearched)


def change_to_request(run: str, change: Change) -> pb.CommitRequest:
    match change:
        case Save():
            save = pb.Save(
                id=str(change.id),
                step=change.step,
                parts=change.parts,
                resumed=change.resumed,
                metrics=change.metrics,
                settings=_settings_to_message(change.settings),
                tolerance=change.tolerance,
                non_finite=None if change.non_finite is None else {"tensors": change.non_finite},
                finished=change.finished,
            )
            return pb.CommitRequest(run=run, save=save)
        case Rollback():
            rollback = pb.Rollback(id=str(change.id), step=change.step)
            return pb.CommitRequest(run=run, rollback=rollback)
        case Pin():
            return pb.CommitRequest(run=run, pin=pb.Pin(step=change.step, pinned=change.pinned))
        case Finish():
            return pb.CommitRequest(run=run, finish=pb.Finish(step=change.step))
        case Claim():
            settings = _settings_to_message(change.settings)
            claim = pb.Claim(id=str(change.id), resumed=change.resumed, settings=settings)
            return pb.CommitRequest(run=run, claim=claim)
        case Forward():
            return pb.CommitRequest(run=run, forward=msgspec.msgpack.encode(change))


def change_from_request(request: pb.CommitRequest) -> Change:
    match request.WhichOneof("change"):
        case "save":
            save = request.save
            return Save(
                SaveId.parse(save.id),
                save.step,
                tuple(save.parts),
                save.resumed,
                dict(sorted(save.metrics.items())),
                _settings_from_message(save.settings),
                save.tolerance,
                tuple(save.non_finite.tensors) if save.HasField("non_finite") else None,
                save.finished,
            )
        case "rollback":
            return Rollback(SaveId.parse(request.rollback.id), request.rollback.step)
        case "pin":
            return Pin(request.pin.step, request.pin.pinned)
        case "finish":
            return Finish(request.finish.step)
        case "claim":
            settings = _settings_from_message(request.claim.settings)
            return Claim(SaveId.parse(request.claim.id), request.claim.resumed, settings)
        case "forward":
            with suppress(errors.DamagedError):
                return unpack(request.forward, Forward)
    raise errors.UsageError("A commit needs a well-formed change, such as a save or a rollback.")


def sweep_to_request(run: str, dry_run: bool, trim: Trim | None) -> pb.SweepRequest:
    request = pb.SweepRequest(run=run, dry_run=dry_run)
    if trim:
        request.trim.settings.CopyFrom(_settings_to_message(trim.settings))
        request.trim.drop_abandoned = trim.drop_abandoned
        request.trim.drop_uncommitted = trim.drop_uncommitted
    return request


def trim_from_request(request: pb.SweepRequest) -> Trim | None:
    if not request.HasField("trim"):
        return None
    trim = request.trim
    return Trim(_settings_from_message(trim.settings), trim.drop_abandoned, trim.drop_uncommitted)


def paths_to_replies(paths: Iterable[str], trim: Trim | None) -> Iterator[pb.SweepReply]:
    if trim:
        yield pb.SweepReply(trimmed=True)
    yield from (pb.SweepReply(path=path) for path in paths)


def paths_from_replies(stream: Iterable[pb.SweepReply], trim: Trim | None) -> list[str]:
    replies = list(stream)
    if trim and not any(reply.trimmed for reply in replies):
        raise errors.VersionError(
            "The server is too old to drop steps or parts without a save, so it kept them. "
            "Upgrade it, or run this command on the run's folder in the server's store."
        )
    return [reply.path for reply in replies if reply.path]


def _settings_to_message(settings: Mapping[str, Any]) -> pb.Settings:
    given = dict(settings)
    if best := given.get("keep_best"):
        given["keep_best"] = pb.Best(metric=best[0], mode=best[1], count=best[2])
    return pb.Settings(**given)


def _settings_from_message(message: pb.Settings) -> dict[str, Any]:
    settings = {field.name: value for field, value in message.ListFields()}
    if best := settings.get("keep_best"):
        settings["keep_best"] = best.metric, best.mode, best.count
    return settings
