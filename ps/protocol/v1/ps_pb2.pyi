from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FLOAT32: _ClassVar[Encoding]
    BFLOAT16: _ClassVar[Encoding]
    FLOAT16: _ClassVar[Encoding]
FLOAT32: Encoding
BFLOAT16: Encoding
FLOAT16: Encoding

class Frame(_message.Message):
    __slots__ = ("request", "reply", "size", "data")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    request: Request
    reply: Reply
    size: int
    data: bytes
    def __init__(self, request: _Optional[_Union[Request, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("cluster", "shard", "epoch", "map_version", "wait_seconds", "namespace", "revision", "term", "describe", "create", "inspect", "save", "scale", "drop", "alter", "restore", "erase", "read_attachment", "drain", "pull", "push", "attend", "apply", "list_ids", "read_rows", "list_changes", "turn", "control", "records")
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    MAP_VERSION_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    ALTER_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    ERASE_FIELD_NUMBER: _ClassVar[int]
    READ_ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    ATTEND_FIELD_NUMBER: _ClassVar[int]
    APPLY_FIELD_NUMBER: _ClassVar[int]
    LIST_IDS_FIELD_NUMBER: _ClassVar[int]
    READ_ROWS_FIELD_NUMBER: _ClassVar[int]
    LIST_CHANGES_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    shard: int
    epoch: int
    map_version: int
    wait_seconds: float
    namespace: str
    revision: int
    term: int
    describe: Describe
    create: Create
    inspect: Inspect
    save: Save
    scale: Scale
    drop: Drop
    alter: Alter
    restore: Restore
    erase: Erase
    read_attachment: ReadAttachment
    drain: DrainHost
    pull: Pull
    push: Push
    attend: Attend
    apply: Apply
    list_ids: ListIds
    read_rows: ReadRows
    list_changes: ListChanges
    turn: Turn
    control: Control
    records: Records
    def __init__(self, cluster: _Optional[str] = ..., shard: _Optional[int] = ..., epoch: _Optional[int] = ..., map_version: _Optional[int] = ..., wait_seconds: _Optional[float] = ..., namespace: _Optional[str] = ..., revision: _Optional[int] = ..., term: _Optional[int] = ..., describe: _Optional[_Union[Describe, _Mapping]] = ..., create: _Optional[_Union[Create, _Mapping]] = ..., inspect: _Optional[_Union[Inspect, _Mapping]] = ..., save: _Optional[_Union[Save, _Mapping]] = ..., scale: _Optional[_Union[Scale, _Mapping]] = ..., drop: _Optional[_Union[Drop, _Mapping]] = ..., alter: _Optional[_Union[Alter, _Mapping]] = ..., restore: _Optional[_Union[Restore, _Mapping]] = ..., erase: _Optional[_Union[Erase, _Mapping]] = ..., read_attachment: _Optional[_Union[ReadAttachment, _Mapping]] = ..., drain: _Optional[_Union[DrainHost, _Mapping]] = ..., pull: _Optional[_Union[Pull, _Mapping]] = ..., push: _Optional[_Union[Push, _Mapping]] = ..., attend: _Optional[_Union[Attend, _Mapping]] = ..., apply: _Optional[_Union[Apply, _Mapping]] = ..., list_ids: _Optional[_Union[ListIds, _Mapping]] = ..., read_rows: _Optional[_Union[ReadRows, _Mapping]] = ..., list_changes: _Optional[_Union[ListChanges, _Mapping]] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ..., control: _Optional[_Union[Control, _Mapping]] = ..., records: _Optional[_Union[Records, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("status", "message", "progress", "unsure", "view", "state", "version", "next_row", "created", "last_hash", "restored", "pieces", "checkpoint", "changes", "lost", "diverged", "short_of_copies", "records", "backup", "spare_memory", "spare_log", "step", "worker_timeout", "decision", "counted", "applied", "square_sums")
    class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OK: _ClassVar[Reply.Status]
        WAIT: _ClassVar[Reply.Status]
        RETRY: _ClassVar[Reply.Status]
        INVALID: _ClassVar[Reply.Status]
        NOT_FOUND: _ClassVar[Reply.Status]
        CONFLICT: _ClassVar[Reply.Status]
        LIMIT: _ClassVar[Reply.Status]
        STORAGE: _ClassVar[Reply.Status]
        DEVICE: _ClassVar[Reply.Status]
        LAUNCH: _ClassVar[Reply.Status]
        UNAVAILABLE: _ClassVar[Reply.Status]
        INTERNAL: _ClassVar[Reply.Status]
        FORBIDDEN: _ClassVar[Reply.Status]
    OK: Reply.Status
    WAIT: Reply.Status
    RETRY: Reply.Status
    INVALID: Reply.Status
    NOT_FOUND: Reply.Status
    CONFLICT: Reply.Status
    LIMIT: Reply.Status
    STORAGE: Reply.Status
    DEVICE: Reply.Status
    LAUNCH: Reply.Status
    UNAVAILABLE: Reply.Status
    INTERNAL: Reply.Status
    FORBIDDEN: Reply.Status
    class SquareSumsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Sum
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Sum, _Mapping]] = ...) -> None: ...
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    UNSURE_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NEXT_ROW_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    LAST_HASH_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    DIVERGED_FIELD_NUMBER: _ClassVar[int]
    SHORT_OF_COPIES_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    BACKUP_FIELD_NUMBER: _ClassVar[int]
    SPARE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    SPARE_LOG_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WORKER_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    SQUARE_SUMS_FIELD_NUMBER: _ClassVar[int]
    status: Reply.Status
    message: str
    progress: int
    unsure: bool
    view: View
    state: State
    version: int
    next_row: int
    created: bool
    last_hash: int
    restored: int
    pieces: int
    checkpoint: str
    changes: Changes
    lost: int
    diverged: _containers.RepeatedScalarFieldContainer[str]
    short_of_copies: bool
    records: Records
    backup: BackupState
    spare_memory: int
    spare_log: int
    step: int
    worker_timeout: float
    decision: Decision
    counted: bool
    applied: bool
    square_sums: _containers.MessageMap[str, Sum]
    def __init__(self, status: _Optional[_Union[Reply.Status, str]] = ..., message: _Optional[str] = ..., progress: _Optional[int] = ..., unsure: bool = ..., view: _Optional[_Union[View, _Mapping]] = ..., state: _Optional[_Union[State, _Mapping]] = ..., version: _Optional[int] = ..., next_row: _Optional[int] = ..., created: bool = ..., last_hash: _Optional[int] = ..., restored: _Optional[int] = ..., pieces: _Optional[int] = ..., checkpoint: _Optional[str] = ..., changes: _Optional[_Union[Changes, _Mapping]] = ..., lost: _Optional[int] = ..., diverged: _Optional[_Iterable[str]] = ..., short_of_copies: bool = ..., records: _Optional[_Union[Records, _Mapping]] = ..., backup: _Optional[_Union[BackupState, _Mapping]] = ..., spare_memory: _Optional[int] = ..., spare_log: _Optional[int] = ..., step: _Optional[int] = ..., worker_timeout: _Optional[float] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., counted: bool = ..., applied: bool = ..., square_sums: _Optional[_Mapping[str, Sum]] = ...) -> None: ...

class Describe(_message.Message):
    __slots__ = ("known_version", "known_parameters", "client", "number", "acknowledged")
    KNOWN_VERSION_FIELD_NUMBER: _ClassVar[int]
    KNOWN_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    known_version: int
    known_parameters: int
    client: str
    number: int
    acknowledged: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, known_version: _Optional[int] = ..., known_parameters: _Optional[int] = ..., client: _Optional[str] = ..., number: _Optional[int] = ..., acknowledged: _Optional[_Iterable[int]] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("cluster", "map_version", "shards", "owners", "parameters", "first_parameter", "parameter_count", "applied", "ready", "any_path", "lost", "unlogged", "namespace", "read_only", "serving", "replicated", "standbys")
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    MAP_VERSION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    FIRST_PARAMETER_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_COUNT_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    ANY_PATH_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    UNLOGGED_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    REPLICATED_FIELD_NUMBER: _ClassVar[int]
    STANDBYS_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    map_version: int
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    owners: _containers.RepeatedScalarFieldContainer[int]
    parameters: _containers.RepeatedCompositeFieldContainer[Parameter]
    first_parameter: int
    parameter_count: int
    applied: _containers.RepeatedScalarFieldContainer[int]
    ready: bool
    any_path: bool
    lost: _containers.RepeatedScalarFieldContainer[int]
    unlogged: bool
    namespace: str
    read_only: bool
    serving: bool
    replicated: bool
    standbys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, cluster: _Optional[str] = ..., map_version: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., owners: _Optional[_Iterable[int]] = ..., parameters: _Optional[_Iterable[_Union[Parameter, _Mapping]]] = ..., first_parameter: _Optional[int] = ..., parameter_count: _Optional[int] = ..., applied: _Optional[_Iterable[int]] = ..., ready: bool = ..., any_path: bool = ..., lost: _Optional[_Iterable[int]] = ..., unlogged: bool = ..., namespace: _Optional[str] = ..., read_only: bool = ..., serving: bool = ..., replicated: bool = ..., standbys: _Optional[_Iterable[str]] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("address", "epoch", "tcp", "local", "failure", "message")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    TCP_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    address: str
    epoch: int
    tcp: str
    local: str
    failure: Reply.Status
    message: str
    def __init__(self, address: _Optional[str] = ..., epoch: _Optional[int] = ..., tcp: _Optional[str] = ..., local: _Optional[str] = ..., failure: _Optional[_Union[Reply.Status, str]] = ..., message: _Optional[str] = ...) -> None: ...

class Parameter(_message.Message):
    __slots__ = ("spec", "home", "created", "restored")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    HOME_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    spec: str
    home: int
    created: int
    restored: int
    def __init__(self, spec: _Optional[str] = ..., home: _Optional[int] = ..., created: _Optional[int] = ..., restored: _Optional[int] = ...) -> None: ...

class Create(_message.Message):
    __slots__ = ("spec", "rows", "split_bytes", "id", "first_row", "known_version")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    KNOWN_VERSION_FIELD_NUMBER: _ClassVar[int]
    spec: str
    rows: int
    split_bytes: int
    id: str
    first_row: int
    known_version: int
    def __init__(self, spec: _Optional[str] = ..., rows: _Optional[int] = ..., split_bytes: _Optional[int] = ..., id: _Optional[str] = ..., first_row: _Optional[int] = ..., known_version: _Optional[int] = ...) -> None: ...

class Inspect(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Save(_message.Message):
    __slots__ = ("id", "path", "base", "names")
    ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    id: str
    path: str
    base: str
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., path: _Optional[str] = ..., base: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class ReadAttachment(_message.Message):
    __slots__ = ("path", "piece")
    PATH_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    path: str
    piece: int
    def __init__(self, path: _Optional[str] = ..., piece: _Optional[int] = ...) -> None: ...

class Scale(_message.Message):
    __slots__ = ("id", "shards")
    ID_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    shards: int
    def __init__(self, id: _Optional[str] = ..., shards: _Optional[int] = ...) -> None: ...

class DrainHost(_message.Message):
    __slots__ = ("node", "undo")
    NODE_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    node: str
    undo: bool
    def __init__(self, node: _Optional[str] = ..., undo: bool = ...) -> None: ...

class Drop(_message.Message):
    __slots__ = ("id", "names", "created", "only_unused")
    class CreatedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    ONLY_UNUSED_FIELD_NUMBER: _ClassVar[int]
    id: str
    names: _containers.RepeatedScalarFieldContainer[str]
    created: _containers.ScalarMap[str, int]
    only_unused: bool
    def __init__(self, id: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., created: _Optional[_Mapping[str, int]] = ..., only_unused: bool = ...) -> None: ...

class Alter(_message.Message):
    __slots__ = ("id", "reset_state", "created", "only_different")
    class CreatedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    RESET_STATE_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    ONLY_DIFFERENT_FIELD_NUMBER: _ClassVar[int]
    id: str
    reset_state: bool
    created: _containers.ScalarMap[str, int]
    only_different: bool
    def __init__(self, id: _Optional[str] = ..., reset_state: bool = ..., created: _Optional[_Mapping[str, int]] = ..., only_different: bool = ...) -> None: ...

class Restore(_message.Message):
    __slots__ = ("id", "path", "names", "rename", "checkpoint")
    class RenameEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    RENAME_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    id: str
    path: str
    names: _containers.RepeatedScalarFieldContainer[str]
    rename: _containers.ScalarMap[str, str]
    checkpoint: str
    def __init__(self, id: _Optional[str] = ..., path: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., rename: _Optional[_Mapping[str, str]] = ..., checkpoint: _Optional[str] = ...) -> None: ...

class Erase(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Parts(_message.Message):
    __slots__ = ("names", "counts", "whole", "bags")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    counts: _containers.RepeatedScalarFieldContainer[int]
    whole: _containers.RepeatedScalarFieldContainer[str]
    bags: _containers.RepeatedCompositeFieldContainer[Bags]
    def __init__(self, names: _Optional[_Iterable[str]] = ..., counts: _Optional[_Iterable[int]] = ..., whole: _Optional[_Iterable[str]] = ..., bags: _Optional[_Iterable[_Union[Bags, _Mapping]]] = ...) -> None: ...

class Bags(_message.Message):
    __slots__ = ("name", "ids", "bags", "weighted")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    name: str
    ids: int
    bags: int
    weighted: bool
    def __init__(self, name: _Optional[str] = ..., ids: _Optional[int] = ..., bags: _Optional[int] = ..., weighted: bool = ...) -> None: ...

class Pull(_message.Message):
    __slots__ = ("parts", "encoding", "column")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    parts: Parts
    encoding: Encoding
    column: str
    def __init__(self, parts: _Optional[_Union[Parts, _Mapping]] = ..., encoding: _Optional[_Union[Encoding, str]] = ..., column: _Optional[str] = ...) -> None: ...

class ListIds(_message.Message):
    __slots__ = ("name", "buckets", "first_hash")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_HASH_FIELD_NUMBER: _ClassVar[int]
    name: str
    buckets: _containers.RepeatedScalarFieldContainer[int]
    first_hash: int
    def __init__(self, name: _Optional[str] = ..., buckets: _Optional[_Iterable[int]] = ..., first_hash: _Optional[int] = ...) -> None: ...

class ReadRows(_message.Message):
    __slots__ = ("name", "columns")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    name: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ...) -> None: ...

class ListChanges(_message.Message):
    __slots__ = ("journal", "position")
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    journal: int
    position: int
    def __init__(self, journal: _Optional[int] = ..., position: _Optional[int] = ...) -> None: ...

class Changes(_message.Message):
    __slots__ = ("journal", "position", "gap", "names", "parts", "counts", "steps", "more")
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    journal: int
    position: int
    gap: bool
    names: _containers.RepeatedScalarFieldContainer[str]
    parts: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    steps: _containers.RepeatedScalarFieldContainer[int]
    more: bool
    def __init__(self, journal: _Optional[int] = ..., position: _Optional[int] = ..., gap: bool = ..., names: _Optional[_Iterable[str]] = ..., parts: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., steps: _Optional[_Iterable[int]] = ..., more: bool = ...) -> None: ...

class State(_message.Message):
    __slots__ = ("step", "sum", "sparse")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    step: int
    sum: float
    sparse: bool
    def __init__(self, step: _Optional[int] = ..., sum: _Optional[float] = ..., sparse: bool = ...) -> None: ...

class Push(_message.Message):
    __slots__ = ("action", "client", "number", "parts", "encoding", "lr", "square_sums", "acknowledged", "checked", "resumed", "dense_rows", "round", "then_pull", "assigning", "deleting", "reset_state", "read_at", "report_step")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        APPLY: _ClassVar[Push.Action]
        ASSIGN: _ClassVar[Push.Action]
        STAGE: _ClassVar[Push.Action]
        CHECK: _ClassVar[Push.Action]
        AUDIT: _ClassVar[Push.Action]
        DELETE: _ClassVar[Push.Action]
    APPLY: Push.Action
    ASSIGN: Push.Action
    STAGE: Push.Action
    CHECK: Push.Action
    AUDIT: Push.Action
    DELETE: Push.Action
    class LrEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class SquareSumsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ACTION_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    SQUARE_SUMS_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    CHECKED_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    DENSE_ROWS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    THEN_PULL_FIELD_NUMBER: _ClassVar[int]
    ASSIGNING_FIELD_NUMBER: _ClassVar[int]
    DELETING_FIELD_NUMBER: _ClassVar[int]
    RESET_STATE_FIELD_NUMBER: _ClassVar[int]
    READ_AT_FIELD_NUMBER: _ClassVar[int]
    REPORT_STEP_FIELD_NUMBER: _ClassVar[int]
    action: Push.Action
    client: str
    number: int
    parts: Parts
    encoding: Encoding
    lr: _containers.ScalarMap[str, float]
    square_sums: _containers.ScalarMap[str, float]
    acknowledged: int
    checked: bool
    resumed: _containers.RepeatedScalarFieldContainer[str]
    dense_rows: _containers.RepeatedScalarFieldContainer[str]
    round: int
    then_pull: Pull
    assigning: bool
    deleting: bool
    reset_state: bool
    read_at: int
    report_step: bool
    def __init__(self, action: _Optional[_Union[Push.Action, str]] = ..., client: _Optional[str] = ..., number: _Optional[int] = ..., parts: _Optional[_Union[Parts, _Mapping]] = ..., encoding: _Optional[_Union[Encoding, str]] = ..., lr: _Optional[_Mapping[str, float]] = ..., square_sums: _Optional[_Mapping[str, float]] = ..., acknowledged: _Optional[int] = ..., checked: bool = ..., resumed: _Optional[_Iterable[str]] = ..., dense_rows: _Optional[_Iterable[str]] = ..., round: _Optional[int] = ..., then_pull: _Optional[_Union[Pull, _Mapping]] = ..., assigning: bool = ..., deleting: bool = ..., reset_state: bool = ..., read_at: _Optional[int] = ..., report_step: bool = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("client", "number", "seconds", "step", "pushed", "rank", "alone")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PUSHED_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    client: str
    number: int
    seconds: float
    step: int
    pushed: bool
    rank: int
    alone: bool
    def __init__(self, client: _Optional[str] = ..., number: _Optional[int] = ..., seconds: _Optional[float] = ..., step: _Optional[int] = ..., pushed: bool = ..., rank: _Optional[int] = ..., alone: bool = ...) -> None: ...

class Attend(_message.Message):
    __slots__ = ("action", "client", "rank", "workers", "max_staleness", "pushes", "number", "round")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        BEAT: _ClassVar[Attend.Action]
        LEAVE: _ClassVar[Attend.Action]
        READY: _ClassVar[Attend.Action]
        ADVANCE: _ClassVar[Attend.Action]
        CLAIM: _ClassVar[Attend.Action]
    BEAT: Attend.Action
    LEAVE: Attend.Action
    READY: Attend.Action
    ADVANCE: Attend.Action
    CLAIM: Attend.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
    PUSHES_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    action: Attend.Action
    client: str
    rank: int
    workers: int
    max_staleness: int
    pushes: int
    number: int
    round: int
    def __init__(self, action: _Optional[_Union[Attend.Action, str]] = ..., client: _Optional[str] = ..., rank: _Optional[int] = ..., workers: _Optional[int] = ..., max_staleness: _Optional[int] = ..., pushes: _Optional[int] = ..., number: _Optional[int] = ..., round: _Optional[int] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("round", "clients", "numbers")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    round: int
    clients: _containers.RepeatedScalarFieldContainer[str]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, round: _Optional[int] = ..., clients: _Optional[_Iterable[str]] = ..., numbers: _Optional[_Iterable[int]] = ...) -> None: ...

class Apply(_message.Message):
    __slots__ = ("decision", "square_sums", "then_pull", "client", "acknowledged")
    class SquareSumsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    DECISION_FIELD_NUMBER: _ClassVar[int]
    SQUARE_SUMS_FIELD_NUMBER: _ClassVar[int]
    THEN_PULL_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    decision: Decision
    square_sums: _containers.ScalarMap[str, float]
    then_pull: Pull
    client: str
    acknowledged: int
    def __init__(self, decision: _Optional[_Union[Decision, _Mapping]] = ..., square_sums: _Optional[_Mapping[str, float]] = ..., then_pull: _Optional[_Union[Pull, _Mapping]] = ..., client: _Optional[str] = ..., acknowledged: _Optional[int] = ...) -> None: ...

class Sum(_message.Message):
    __slots__ = ("terms",)
    TERMS_FIELD_NUMBER: _ClassVar[int]
    terms: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, terms: _Optional[_Iterable[float]] = ...) -> None: ...

class Control(_message.Message):
    __slots__ = ("key", "action", "arguments")
    KEY_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    key: str
    action: str
    arguments: str
    def __init__(self, key: _Optional[str] = ..., action: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class BackupState(_message.Message):
    __slots__ = ("durable", "compacting", "blocked")
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    COMPACTING_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_FIELD_NUMBER: _ClassVar[int]
    durable: int
    compacting: bool
    blocked: bool
    def __init__(self, durable: _Optional[int] = ..., compacting: bool = ..., blocked: bool = ...) -> None: ...

class Records(_message.Message):
    __slots__ = ("key", "position", "headers", "sizes", "end")
    KEY_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    key: str
    position: int
    headers: _containers.RepeatedScalarFieldContainer[bytes]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    end: int
    def __init__(self, key: _Optional[str] = ..., position: _Optional[int] = ..., headers: _Optional[_Iterable[bytes]] = ..., sizes: _Optional[_Iterable[int]] = ..., end: _Optional[int] = ...) -> None: ...
