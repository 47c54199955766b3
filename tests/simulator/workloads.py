"""What the workers do, and exact oracles for what the cluster may then hold.

`check(values, low, high)` is given what `read` saw of a state in which each worker's first
`low[rank]` pushes had been acknowledged, and no more than `high[rank]` had been begun.
"""

import re
from collections import Counter

import numpy as np

import ps

IDS = np.array([-(2**63), -1, 2**63 - 1, *range(21)])
UNIT = 12  # the mean over up to four workers of multiples of this is an integer


class Workload:
    lossy = False  # It runs without a log, and shards die.
    following = None  # The model server that follows its namespace, if one does.
    rescales = True  # Its results do not depend on the number of shards.

    def __init__(self, world, workers, mode):
        self._world = world
        self.events = Counter()
        self.workers, self.mode = workers, mode
        self.max_staleness = None
        self.seed = world.random.getrandbits(32)
        self.restart()

    def restart(self):
        self.acknowledged, self.begun = [0] * self.workers, [0] * self.workers

    def insist(self, call):
        """Repeats a call for as long as a full disk refuses it."""
        while True:
            try:
                return call()
            except ps.LimitError as error:
                self._world.log(f"{self._world.scheduler.process} is refused: {error}")
                self.events["refusal"] += 1
                self._world.scheduler.sleep(0.5)

    def write(self, client, call):
        """Makes a push or an assignment exactly once, whatever a full disk does to it."""

        def send():
            try:
                return call()
            except ps.LimitError as error:
                # Otherwise it must have changed nothing, or its repeat will show as a double.
                if "Do not repeat it" not in str(error) and "was applied" not in str(error):
                    raise
            return self.insist(lambda: client._session.settle(client._session.deadline()))

        return self.insist(send)

    def push(self, client, rank, gradients, wanted, rng):
        """Returns what `wanted` holds afterwards."""
        self.begun[rank] += 1
        ways = [
            lambda: client.push_pull(gradients, wanted),
            lambda: client.push(gradients),
            lambda: client.push_pull_async(gradients, wanted).result(),
            lambda: self._queue(client, gradients, wanted),
        ]
        pulled = self.write(client, ways[rng.integers(len(ways))])
        self.acknowledged[rank] += 1
        return pulled or client.pull_many(wanted)

    def _queue(self, client, gradients, wanted):
        """Futures take effect in order, so the last pull must see the push."""
        futures = [
            client.pull_async(wanted),
            client.push_async(gradients),
            client.pull_async(wanted),
        ]
        self.events["future"] += 1
        pulled, *_ = [future.result() for future in reversed(futures)]
        return pulled


class Sums(Workload):
    """Integer SGD. Each worker has a column to itself, and each push a cell of "marks".

    Before some pushes, a worker assigns the number of that push to its own rows of "assigned".
    """

    WANTED = (("table", IDS), ("spread", None), ("small", None), ("marks", None))

    def __init__(self, world):
        random = world.random
        super().__init__(world, random.randint(1, 4), random.choice(["async", "sync"]))
        if self.mode == "async":
            self.max_staleness = random.choice([None, None, 0, 2])
        self.steps = [random.randint(2, 24 // max(self.workers, 2)) for _ in range(self.workers)]
        self.mortal = [rank for rank in range(self.workers) if random.random() < 0.2]
        self.worker_timeout = random.choice([2.0, 10.0])
        self._rows = {"table": len(IDS), "spread": 10, "small": 2, "marks": max(self.steps)}
        self._sums = {
            n: np.zeros((self.workers, max(self.steps), r)) for n, r in self._rows.items()
        }
        self._assigns = [[s for s in range(n) if random.random() < 0.3] for n in self.steps]
        self._named = {name: np.zeros(sums.shape[:2], int) for name, sums in self._sums.items()}

    def create(self, client):
        sgd = ps.Sgd(lr=1.0)
        client.create_table("table", self.workers, optimizer=sgd, init=ps.Zeros())
        for name in ("spread", "small", "marks"):
            client.create_parameter(name, np.zeros((self._rows[name], self.workers)), optimizer=sgd)
        first = np.arange(4 * self.workers), np.full((4 * self.workers, 1), -1)
        client.create_table("assigned", 1, optimizer=None, rows=first)

    def step(self, client, rank, step):
        rng, gradients = np.random.default_rng([self.seed, rank, step]), {}
        if step in self._assigns[rank]:
            own = 4 * rank + np.arange(4)
            self.write(client, lambda: client.assign("assigned", own, np.full((4, 1), step)))
            assert (client.pull("assigned", own) == step).all()
            self.events["assign"] += 1
        for name, count in self._rows.items():
            if self.mode == "async" and name != "marks" and rng.random() < 0.2:
                continue
            sparse = name == "table" or (name == "spread" and rng.random() < 0.3)
            rows = rng.integers(0, count, rng.integers(0, 12)) if sparse else np.arange(count)
            values = np.zeros((len(rows), self.workers))
            values[:, rank] = rows == step if name == "marks" else rng.integers(1, 99, len(rows))
            np.add.at(self._sums[name][rank, step], rows, values[:, rank])
            self._named[name][rank, step] = 1
            ids = IDS[rows] if name == "table" else rows
            gradients[name] = ps.GradientSlice(ids, UNIT * values) if sparse else UNIT * values
        if "table" in gradients and rng.random() < 0.5:
            gradients["table"] = self._bag_gradient(rank, step, rng)
        pulled = self.push(client, rank, gradients, dict(self.WANTED), rng)
        self._check_column(pulled, rank, step + 1, step + 1)
        if rng.random() < 0.3:
            # Only this worker writes its column, and sums of small integers are exact.
            pooled = client.pull("table", ps.Bags(IDS.reshape(2, -1), pool="shards"))[:, rank]
            expected = pulled["table"][:, rank].reshape(2, -1).sum(1)
            assert (pooled == expected).all(), f"worker {rank} pooled {pooled}, not {expected}"

    def _bag_gradient(self, rank, step, rng):
        """Replaces the step's gradient of the table with that of two long bags."""
        rows = rng.permutation(len(IDS))[: 2 * rng.integers(8, 13)].reshape(2, -1)
        weights = rng.integers(1, 4, rows.shape) if rng.random() < 0.3 else None
        values = np.zeros((2, self.workers))
        values[:, rank] = rng.integers(1, 99, 2)
        self._sums["table"][rank, step] = 0
        self._sums["table"][rank, step, rows] = values[:, [rank]] * (
            1 if weights is None else weights
        )
        return ps.BagGradient(ps.Bags(IDS[rows], weights=weights), UNIT * values)

    def read(self, client):
        steps = {name: client.state(name, [])["step"] for name in self._rows}
        wanted = dict(self.WANTED, assigned=np.arange(4 * self.workers).reshape(-1, 4))
        return client.pull_many(wanted) | {"steps": steps}

    def check(self, values, low, high):
        for rank in range(self.workers):
            self._check_column(values, rank, low[rank], high[rank])
            assigns, found = [-1, *self._assigns[rank]], {*values["assigned"][rank].flat}
            allowed = {s for s in assigns if low[rank] <= s <= high[rank]}
            allowed.add(max(s for s in assigns if s < low[rank]))
            assert found <= allowed, f"worker {rank} has assigned {found}, not one of {allowed}"
        for name, step in values["steps"].items():
            self.check_step(values, name, step, low, high)

    def check_step(self, values, name, step, low, high):
        if self.mode == "sync":  # the marks of each round add up to one unit
            least = most = -values["marks"].sum() / UNIT
        else:
            named = self._named[name]
            least, most = (sum(named[r, :n].sum() for r, n in enumerate(ns)) for ns in (low, high))
        assert least <= step <= most, f"{name!r} is at step {step}, not {least} to {most}"

    def _check_column(self, values, rank, low, high):
        shares = np.full(self._rows["marks"], UNIT)
        if self.mode == "sync":  # all shards are at one round
            shares = -values["marks"][:, rank]
            counted = np.count_nonzero(shares)
            assert low <= counted <= high, f"worker {rank} has marks {shares} after {low} pushes"
            assert {*shares[:counted]} <= {UNIT / n for n in range(1, self.workers + 1)}, shares
            low = high = counted
        for name, sums in self._sums.items():
            allowed = np.array(
                [-shares[:count] @ sums[rank, :count] for count in range(low, high + 1)]
            )
            found = values[name][:, rank]
            assert (found == allowed).any(axis=0).all(), (
                f"after {low} to {high} pushes of worker {rank}, {name!r} holds\n{found}\n"
                f"but may only hold\n{allowed}"
            )


class Training(Workload):
    """Optimizers with state, and gradients that depend on what was pulled.

    The first run, undisturbed and on one shard, is what the second must equal bit for bit.
    """

    WANTED = (("table", IDS), ("spread", None), ("whole", None))
    OPTIMIZERS = (
        ps.Adam(lr=0.1),
        ps.Adam(lr=0.1, ema=ps.Ema(0.9)),
        ps.Adagrad(lr=0.1, rowwise=True),
        ps.Ftrl(lr=0.1),
        ps.Sgd(lr=0.1, momentum=0.9, dedup="mean"),
        ps.Storm(lr=0.1),
    )
    OPTIONS = (
        {},
        {"dtype": "bfloat16"},
        {"max_age": 2},
        {"max_rows": 9},
        {"max_rows": 12, "evict": "lfu"},
        {"min_count": 2, "counters": 1 << 18},
    )

    def __init__(self, world):
        random = world.random
        workers = random.randint(1, 3)
        super().__init__(world, workers, "sync" if workers > 1 else "async")
        self.steps = [random.randint(4, 18 // max(workers, 2))] * workers
        self.mortal = []
        self.worker_timeout = 500.0  # being dropped would change the result
        self._optimizer = random.choice(self.OPTIMIZERS)
        self._options = random.choices(self.OPTIONS, [4, 2, 4, 1.5, 1.5, 0.2])[0]
        self.rescales = "max_rows" not in self._options
        self.events["max_rows"] += not self.rescales
        self._pulled = {}
        self._history = []  # what `read` gave after each step of the first run

    def create(self, client):
        client.create_table("table", 3, optimizer=self._optimizer, **self._options)
        client.create_parameter("spread", np.ones((7, 2)), optimizer=ps.Adam(lr=0.1))
        client.create_parameter("whole", np.ones((3, 2)), optimizer=ps.Sgd(lr=0.1, lars=0.5))

    def step(self, client, rank, step):
        rng, wanted = np.random.default_rng([self.seed, rank, step]), dict(self.WANTED)
        if step == 0:
            self._pulled[rank] = client.pull_many(wanted)
            self._record(client, rank, 0)
        gradients = {n: v / 2 + rng.normal(size=v.shape) for n, v in self._pulled[rank].items()}
        rows = rng.integers(0, len(IDS), 10)
        gradients["table"] = ps.GradientSlice(IDS[rows], gradients["table"][rows])
        if rng.random() < 0.5:
            bags = ps.Bags(rng.choice(IDS, (2, 9)), mode=rng.choice(["sum", "mean"]).item())
            gradients["table"] = ps.BagGradient(bags, gradients["table"].values[:2])
        self._pulled[rank] = self.push(client, rank, gradients, wanted, rng)
        self._record(client, rank, step + 1)
        if step + 1 < len(self._history):
            for name, values in self._pulled[rank].items():
                same = values.tobytes() == self._history[step + 1][name][0].tobytes()
                assert same, f"worker {rank} pulled other bits of {name!r} after step {step + 1}"

    def read(self, client):
        """For each name its weights, its step, and the bits of each row with its state."""
        values = {}
        for name, ids in self.WANTED:
            weights, state = client.pull(name, ids), client.state(name, ids)
            columns = [weights, *(v for v in state.values() if isinstance(v, np.ndarray))]
            values[name] = weights, state["step"], np.column_stack(columns).view(np.uint32)
        return values

    def check(self, values, low, high):
        low, high = max(low), min(high)
        if self.mode == "sync":
            assert low <= values["table"][1] <= high, f"not at a round from {low} to {high}"
            low = high = values["table"][1]
        for name, (_, step, bits) in values.items():
            self.check_step(values, name, step, [low], [high])
            allowed = np.array([past[name][2] for past in self._history[low : high + 1]])
            wrong = np.flatnonzero(~(bits == allowed).all(axis=2).any(axis=0))
            assert not len(wrong), f"rows {wrong} of {name!r} are of no step from {low} to {high}"

    def check_step(self, values, name, step, low, high):
        assert low[0] <= step <= high[0], f"{name!r} is at step {step}, not {low[0]} to {high[0]}"

    def _record(self, client, rank, step):
        if rank == 0 and step == len(self._history):
            self._history.append(self.read(client))


class Losses(Workload):
    """Shards die with no log. Each push has a column to itself, which shows where it is missing."""

    WANTED = (("table", IDS), ("spread", None), ("small", None))
    lossy = True

    def __init__(self, world):
        random = world.random
        super().__init__(world, random.randint(1, 3), random.choice(["async", "sync"]))
        self.steps = [random.randint(3, 8)] * self.workers
        self.mortal = []
        self.worker_timeout = 500.0  # A dropped worker would wait for rounds that never come.
        self._rows = {"table": len(IDS), "spread": 7, "small": 1}
        shape, self._deleted = (self.workers, self.steps[0]), []
        self._pushed = {name: np.zeros((rows, *shape), bool) for name, rows in self._rows.items()}

    def create(self, client):
        sgd, width = ps.Sgd(lr=1.0), sum(self.steps)
        client.create_table("table", width, optimizer=sgd, init=ps.Zeros())
        for name in ("spread", "small"):
            client.create_parameter(name, np.ones((self._rows[name], width)), optimizer=sgd)
        client.create_table("erased", 1, optimizer=None, rows=(range(width), np.ones((width, 1))))

    def step(self, client, rank, step):
        rng, gradients = np.random.default_rng([self.seed, rank, step]), {}
        for name, pushed in self._pushed.items():
            if rng.random() < 0.7:
                pushed[:, rank, step] = True
                values = np.zeros(pushed.shape)
                values[:, rank, step] = UNIT
                values = values.reshape(len(pushed), -1)
                gradients[name] = ps.GradientSlice(IDS, values) if name == "table" else values
        self.push(client, rank, gradients, {"small": None}, rng)
        if rng.random() < 0.3:  # A deletion is logged, but must not hide the loss of that push.
            self._deleted.append(id_ := rank * self.steps[0] + step)
            self.write(client, lambda: client.delete("erased", [id_]))

    def check_losses(self, client, listeners):
        """`listeners` has, by rank, the process of each worker that closed after the last fault."""
        gone = np.flatnonzero(~client.contains("erased", range(sum(self.steps)))).tolist()
        assert gone == sorted(self._deleted), f"{gone} are gone after deleting {self._deleted}"
        missing = np.zeros((self.workers, self.steps[0]), bool)
        shares = {0, UNIT} if self.mode == "async" else {0, UNIT, UNIT / 2, UNIT / 3}
        for name, values in client.pull_many(dict(self.WANTED)).items():
            added = ((name != "table") - values).reshape(self._pushed[name].shape)
            assert {*added.flat} <= shares, f"{name!r} may only hold {shares}, not {added}"
            assert not added[~self._pushed[name]].any(), f"{name!r} has what nobody pushed"
            missing |= (self._pushed[name] & (added == 0)).any(axis=0)
        shards = client.status()["shards"]
        rollbacks, warnings = sum(shard["rollbacks"] for shard in shards), self._world.warnings
        assert rollbacks or not missing.any(), "pushes are lost, and the status is silent"
        assert rollbacks or not warnings, f"nothing can be lost, and yet {warnings}"
        for rank, process in listeners.items():
            heard = " ".join(message for warned, message in warnings if warned is process)
            told = sum(map(int, re.findall(r"the last (\d+)", heard)))
            lost = missing[rank].sum()
            assert told >= lost, f"worker {rank} lost {lost} pushes in silence, and heard of {told}"
        self.events["loss"] += missing.any()
