"""The options of one `shardwell train`, and the part of them that its workers are given."""

from dataclasses import dataclass
from pathlib import Path

from ps.bags import POOLS
from ps.errors import InvalidError
from ps.protocol.namespaces import as_namespace
from ps.protocol.warmup import MODES
from ps.slices import as_choice
from ps.train.data import Dataset, ReadOptions
from ps.train.model_config import ModelConfig

REPORT_STEPS = 20  # A worker reports its progress at least once in this many steps.


@dataclass(frozen=True)
class Parallelism:
    """How the training is divided among the workers, and how they keep in step."""

    workers: int = 1
    mode: str = "warmup"
    max_staleness: int | None = None
    batch_size: int = 256  # This many rows go into one update on the servers.
    prefetch: bool = False
    pool: str = "worker"
    gpus_per_worker: int = 0

    def __post_init__(self) -> None:
        as_choice(self.mode, "--mode", MODES)
        as_choice(self.pool, "--pool", POOLS)
        if self.mode == "sync" and self.max_staleness is not None:
            raise InvalidError("--max-staleness bounds asynchronous workers: drop --mode sync")

    @property
    def worker_batch_size(self) -> int:
        """The rows in one worker's batch. Synchronous workers divide `batch_size` among them."""
        return -(-self.batch_size // self.workers) if self.mode == "sync" else self.batch_size

    @property
    def step_rows(self) -> int:
        """The rows consumed when every worker has taken one step."""
        return self.worker_batch_size * self.workers


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Everything on the command line of `shardwell train`, checked for contradictions."""

    train: tuple[str, ...] = ()  # With no files, the run trains on a generated click log.
    valid: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    reading: ReadOptions
    model_config: ModelConfig
    parallelism: Parallelism
    epochs: int = 1
    valid_every: int | None = None
    patience: int | None = None
    save_every: int | None = None
    out: Path | None = None
    resume: bool = False
    init_from: Path | None = None
    address: str | None = None
    ray_address: str | None = None
    nodes: int | None = None
    namespace: str | None = None
    shards: int | None = None
    device: str | None = None
    durability: str | None = None

    def __post_init__(self) -> None:
        own_cluster = self.shards or self.device or self.durability
        for wrong, message in (
            (
                not self.train and (self.valid or self.test),
                "--valid and --test need training files: name them first",
            ),
            (
                self.train and not self.valid and (self.patience or self.valid_every),
                "--patience and --valid-every need --valid FILE",
            ),
            (
                self.out is None and (self.resume or self.save_every),
                "--resume and --save-every need --out DIR",
            ),
            (
                self.address and own_cluster,
                "--shards, --device and --durability are for a new cluster, not for --address",
            ),
            (
                self.train and self.reading.group and not (self.valid or self.test),
                "--gauc needs --valid or --test, to be measured on",
            ),
            (
                self.init_from and self.out and self.init_from.resolve() == self.out.resolve(),
                "--init-from leaves its folder as it is: give another --out",
            ),
            (
                self.address and self.ray_address,
                "--ray-address starts a new cluster, and --address uses a running one: give one",
            ),
            (self.nodes and not self.ray_address, "--nodes needs --ray-address"),
            (
                self.ray_address and not self.train,
                "--ray-address needs training files that all hosts can see",
            ),
            (
                self.ray_address and self.patience and not self.out,
                "with --ray-address, --patience needs an --out that all hosts share",
            ),
            (
                (self.address or self.ray_address) and self.init_from and not self.out,
                "--init-from needs an --out that all of the cluster's hosts share",
            ),
            (
                self.namespace is not None and as_namespace(self.namespace) and not self.address,
                "--namespace is for a running cluster: add --address",
            ),
        ):
            if wrong:
                raise InvalidError(message)


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker needs to start."""

    address: str
    token: str | None
    namespace: str
    model_config: ModelConfig
    parallelism: Parallelism
    datasets: dict[str, Dataset]  # The keys are "train", and perhaps "valid" and "test".
    fingerprints: dict[str, int]  # Those of the datasets' files, by their paths.
    shared_file: str | None  # Every host must see this file, as it shows that they share --out.
    working_directory: str
    import_paths: list[str]  # A user's class may be imported from these too.
