from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HeadRequest(_message.Message):
    __slots__ = ("run", "check_all")
    RUN_FIELD_NUMBER: _ClassVar[int]
    CHECK_ALL_FIELD_NUMBER: _ClassVar[int]
    run: str
    check_all: bool
    def __init__(self, run: _Optional[str] = ..., check_all: bool = ...) -> None: ...

class HeadReply(_message.Message):
    __slots__ = ("commit", "damaged", "durable")
    class DamagedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    commit: bytes
    damaged: _containers.ScalarMap[str, str]
    durable: Durable
    def __init__(self, commit: _Optional[bytes] = ..., damaged: _Optional[_Mapping[str, str]] = ..., durable: _Optional[_Union[Durable, _Mapping]] = ...) -> None: ...

class Durable(_message.Message):
    __slots__ = ("id", "step", "delay")
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    DELAY_FIELD_NUMBER: _ClassVar[int]
    id: int
    step: int
    delay: float
    def __init__(self, id: _Optional[int] = ..., step: _Optional[int] = ..., delay: _Optional[float] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ("run", "save", "last")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    run: str
    save: str
    last: bool
    def __init__(self, run: _Optional[str] = ..., save: _Optional[str] = ..., last: bool = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("start", "data", "end")
    START_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: UploadStart
    data: bytes
    end: UploadEnd
    def __init__(self, start: _Optional[_Union[UploadStart, _Mapping]] = ..., data: _Optional[bytes] = ..., end: _Optional[_Union[UploadEnd, _Mapping]] = ...) -> None: ...

class UploadStart(_message.Message):
    __slots__ = ("run", "part", "offer")
    RUN_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    run: str
    part: str
    offer: Offer
    def __init__(self, run: _Optional[str] = ..., part: _Optional[str] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("parent", "state_bytes", "fold")
    PARENT_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FOLD_FIELD_NUMBER: _ClassVar[int]
    parent: str
    state_bytes: int
    fold: bool
    def __init__(self, parent: _Optional[str] = ..., state_bytes: _Optional[int] = ..., fold: bool = ...) -> None: ...

class UploadEnd(_message.Message):
    __slots__ = ("size", "digest")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    size: int
    digest: bytes
    def __init__(self, size: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class UploadReply(_message.Message):
    __slots__ = ("replicated", "folded")
    REPLICATED_FIELD_NUMBER: _ClassVar[int]
    FOLDED_FIELD_NUMBER: _ClassVar[int]
    replicated: bool
    folded: bool
    def __init__(self, replicated: bool = ..., folded: bool = ...) -> None: ...

class CommitRequest(_message.Message):
    __slots__ = ("run", "save", "rollback", "pin", "claim", "finish", "forward")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    ROLLBACK_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    run: str
    save: Save
    rollback: Rollback
    pin: Pin
    claim: Claim
    finish: Finish
    forward: bytes
    def __init__(self, run: _Optional[str] = ..., save: _Optional[_Union[Save, _Mapping]] = ..., rollback: _Optional[_Union[Rollback, _Mapping]] = ..., pin: _Optional[_Union[Pin, _Mapping]] = ..., claim: _Optional[_Union[Claim, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., forward: _Optional[bytes] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ("id", "step", "parts", "resumed", "metrics", "settings", "tolerance", "non_finite", "finished")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    id: str
    step: int
    parts: _containers.RepeatedScalarFieldContainer[str]
    resumed: int
    metrics: _containers.ScalarMap[str, float]
    settings: Settings
    tolerance: float
    non_finite: NonFinite
    finished: bool
    def __init__(self, id: _Optional[str] = ..., step: _Optional[int] = ..., parts: _Optional[_Iterable[str]] = ..., resumed: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., tolerance: _Optional[float] = ..., non_finite: _Optional[_Union[NonFinite, _Mapping]] = ..., finished: bool = ...) -> None: ...

class NonFinite(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tensors: _Optional[_Iterable[str]] = ...) -> None: ...

class Settings(_message.Message):
    __slots__ = ("window", "max_replay", "keep_older", "keep_every", "keep_best")
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLAY_FIELD_NUMBER: _ClassVar[int]
    KEEP_OLDER_FIELD_NUMBER: _ClassVar[int]
    KEEP_EVERY_FIELD_NUMBER: _ClassVar[int]
    KEEP_BEST_FIELD_NUMBER: _ClassVar[int]
    window: int
    max_replay: int
    keep_older: int
    keep_every: int
    keep_best: Best
    def __init__(self, window: _Optional[int] = ..., max_replay: _Optional[int] = ..., keep_older: _Optional[int] = ..., keep_every: _Optional[int] = ..., keep_best: _Optional[_Union[Best, _Mapping]] = ...) -> None: ...

class Best(_message.Message):
    __slots__ = ("metric", "mode", "count")
    METRIC_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    metric: str
    mode: str
    count: int
    def __init__(self, metric: _Optional[str] = ..., mode: _Optional[str] = ..., count: _Optional[int] = ...) -> None: ...

class Rollback(_message.Message):
    __slots__ = ("id", "step")
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    id: str
    step: int
    def __init__(self, id: _Optional[str] = ..., step: _Optional[int] = ...) -> None: ...

class Pin(_message.Message):
    __slots__ = ("step", "pinned")
    STEP_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    step: int
    pinned: bool
    def __init__(self, step: _Optional[int] = ..., pinned: bool = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("step",)
    STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    def __init__(self, step: _Optional[int] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("id", "resumed", "settings")
    ID_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    id: str
    resumed: int
    settings: Settings
    def __init__(self, id: _Optional[str] = ..., resumed: _Optional[int] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("offset", "size")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    size: int
    def __init__(self, offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("run", "part", "ranges")
    RUN_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    run: str
    part: str
    ranges: _containers.RepeatedCompositeFieldContainer[Range]
    def __init__(self, run: _Optional[str] = ..., part: _Optional[str] = ..., ranges: _Optional[_Iterable[_Union[Range, _Mapping]]] = ...) -> None: ...

class ChunkId(_message.Message):
    __slots__ = ("bundle", "number")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    bundle: int
    number: int
    def __init__(self, bundle: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class ReadDecodedRequest(_message.Message):
    __slots__ = ("run", "part", "digest", "chunks")
    RUN_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    run: str
    part: str
    digest: bytes
    chunks: _containers.RepeatedCompositeFieldContainer[ChunkId]
    def __init__(self, run: _Optional[str] = ..., part: _Optional[str] = ..., digest: _Optional[bytes] = ..., chunks: _Optional[_Iterable[_Union[ChunkId, _Mapping]]] = ...) -> None: ...

class ReadReply(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("run", "only", "dtype", "rank", "cursor")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ONLY_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    run: str
    only: _containers.RepeatedScalarFieldContainer[str]
    dtype: str
    rank: int
    cursor: str
    def __init__(self, run: _Optional[str] = ..., only: _Optional[_Iterable[str]] = ..., dtype: _Optional[str] = ..., rank: _Optional[int] = ..., cursor: _Optional[str] = ...) -> None: ...

class FollowReply(_message.Message):
    __slots__ = ("header", "data", "end", "empty", "finished")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    EMPTY_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    header: bytes
    data: bytes
    end: bool
    empty: bool
    finished: bool
    def __init__(self, header: _Optional[bytes] = ..., data: _Optional[bytes] = ..., end: bool = ..., empty: bool = ..., finished: bool = ...) -> None: ...

class LeaseRequest(_message.Message):
    __slots__ = ("run", "parts")
    RUN_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    run: str
    parts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, run: _Optional[str] = ..., parts: _Optional[_Iterable[str]] = ...) -> None: ...

class LeaseReply(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: str
    def __init__(self, lease: _Optional[str] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("run", "lease")
    RUN_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    run: str
    lease: str
    def __init__(self, run: _Optional[str] = ..., lease: _Optional[str] = ...) -> None: ...

class ReleaseReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SweepRequest(_message.Message):
    __slots__ = ("run", "dry_run", "trim")
    RUN_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    TRIM_FIELD_NUMBER: _ClassVar[int]
    run: str
    dry_run: bool
    trim: Trim
    def __init__(self, run: _Optional[str] = ..., dry_run: bool = ..., trim: _Optional[_Union[Trim, _Mapping]] = ...) -> None: ...

class Trim(_message.Message):
    __slots__ = ("settings", "drop_abandoned", "drop_uncommitted")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    DROP_ABANDONED_FIELD_NUMBER: _ClassVar[int]
    DROP_UNCOMMITTED_FIELD_NUMBER: _ClassVar[int]
    settings: Settings
    drop_abandoned: bool
    drop_uncommitted: bool
    def __init__(self, settings: _Optional[_Union[Settings, _Mapping]] = ..., drop_abandoned: bool = ..., drop_uncommitted: bool = ...) -> None: ...

class SweepReply(_message.Message):
    __slots__ = ("path", "trimmed")
    PATH_FIELD_NUMBER: _ClassVar[int]
    TRIMMED_FIELD_NUMBER: _ClassVar[int]
    path: str
    trimmed: bool
    def __init__(self, path: _Optional[str] = ..., trimmed: bool = ...) -> None: ...

class SearchRequest(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: str
    def __init__(self, run: _Optional[str] = ...) -> None: ...

class SearchReply(_message.Message):
    __slots__ = ("runs", "unsearched")
    RUNS_FIELD_NUMBER: _ClassVar[int]
    UNSEARCHED_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[RunSummary]
    unsearched: int
    def __init__(self, runs: _Optional[_Iterable[_Union[RunSummary, _Mapping]]] = ..., unsearched: _Optional[int] = ...) -> None: ...

class RunSummary(_message.Message):
    __slots__ = ("name", "checkpoints", "step", "time", "state_bytes", "stored_bytes", "problem", "diverged", "finished")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DIVERGED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    name: str
    checkpoints: int
    step: int
    time: float
    state_bytes: int
    stored_bytes: int
    problem: str
    diverged: bool
    finished: bool
    def __init__(self, name: _Optional[str] = ..., checkpoints: _Optional[int] = ..., step: _Optional[int] = ..., time: _Optional[float] = ..., state_bytes: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., problem: _Optional[str] = ..., diverged: bool = ..., finished: bool = ...) -> None: ...
