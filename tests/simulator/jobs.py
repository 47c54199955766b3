"""Jobs that change their model while they train it, each in a namespace of its own."""

import copy
from contextlib import contextmanager

import numpy as np

import ps
from ps.storage.checkpoint.manifest import Checkpoint
from ps.storage.checkpoint.weights import Weights
from tests.simulator.plain_model import STATE, Plain, Rule
from tests.simulator.workloads import IDS, Workload

_NAMES = ("a", "b", "p")  # The last is a parameter. Every job also has the table "shared".
_CALLS = {
    "push": 5,
    "create": 1,
    "assign": 1.5,
    "delete": 2,
    "alter": 3,
    "drop": 1.5,
    "save": 3,
    "restore": 3,
    "erase": 0.5,
    "stale": 1,
}


@contextmanager
def refused(kind, why):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{why} was not refused")


class Script(Workload):
    """One client makes random calls, and the cluster must follow the plain model.

    In sync mode a second worker stages each round's gradient early, and waits through the edits.
    """

    def __init__(self, world, namespace, allow):
        self._random = random = world.random
        workers = random.choice([1, 1, 2])
        super().__init__(world, workers, "sync" if workers > 1 else "async")
        self.namespace, self._allow = namespace, allow
        self._calls = random.choices([*_CALLS], [*_CALLS.values()], k=random.randint(5, 12))
        self._calls[:0] = ["push", "save"][: random.randint(0, 2)]
        self._first_rule = self._rule()
        # Admission counts are large, and take thousands of the smaller chunks.
        self._admits = world.chunk_bytes > 1000 and random.random() < 0.03
        self.model = {}
        self._saves = {}  # The plain model that each path should hold.
        self._identities, self._known = {}, {}  # Those of the names, and what a bystander knows.
        self._rounds, self._started = 0, world.threading.Event()

    def processes(self, cluster):
        return [lambda: self._lead(cluster), lambda: self._follow(cluster)][: self.workers]

    def check(self, client):
        assert client.parameters().keys() == self.model.keys()
        for name in self.model:
            self._check(client, name)

    def check_saves(self):
        for path, saved in self._saves.items():
            checkpoint = Checkpoint.open(path, opener=self._world.open_folder)
            assert checkpoint.manifest.state.parameters.keys() == saved.keys()
            for name, plain in saved.items():
                weights = Weights.of(checkpoint, name)
                columns = ["w"] if plain.fixed else plain.columns
                blocks = (
                    ((i, [w]) for i, w in weights.blocks())
                    if plain.fixed
                    else weights.rows(columns)
                )
                plain.check(f"{name!r} in {path}", _by_id(columns, blocks))
                assert weights.step == plain.step

    def _connect(self, cluster, rank):
        options = {"mode": self.mode, "workers": self.workers, "namespace": self.namespace}
        return cluster.connect(f"{self.namespace}-{rank}", rank=rank, **options)

    def _lead(self, cluster):
        client = self._connect(cluster, 0)
        self._bystander = cluster.connect(f"{self.namespace}-bystander", namespace=self.namespace)
        self._declare(client, "shared", Plain(2, 1.0, self._first_rule))
        self._started.set()
        for _ in range(self._random.randint(1, 2)):
            self._create(client)
        for call in self._calls:
            self._allow(1)
            self._world.log(f"{self.namespace!r} calls {call}")
            getattr(self, f"_{call}")(client)
            if self._random.random() < 0.4:
                self._check(client, self._name())
                if self.following:
                    self.following.check(client)
        client.close()

    def _follow(self, cluster):
        client = self._connect(cluster, 1)
        self._started.wait()
        for round_ in range(self._calls.count("push")):
            ids, values = self._other_gradient(round_)
            self.write(
                client, lambda i=ids, v=values: client.push({"shared": ps.GradientSlice(i, v)})
            )
        client.close()

    def _other_gradient(self, round_):
        rng = np.random.default_rng([self.seed, round_])
        return rng.choice(IDS, 6), rng.integers(1, 9, (6, 2))

    def _rule(self, kind=None):
        choose = self._random.choice
        return Rule(
            kind or choose([*STATE]), choose([0.5, 1.0, 2.0]), choose([None, None, 0.5, 0.25])
        )

    def _name(self, keep=lambda name, plain: True):
        return self._random.choice(
            [n for n, plain in self.model.items() if keep(n, plain)] or [None]
        )

    def _rows(self, plain):
        """Returns some ids, which may repeat, and a row of values for each."""
        rng = np.random.default_rng(self._random.getrandbits(32))
        ids = rng.choice(np.arange(plain.fixed) if plain.fixed else IDS, rng.integers(0, 14))
        return ids, rng.integers(1, 9, (len(ids), plain.width)).astype(float)

    def _declare(self, client, name, plain):
        optimizer, first = (
            plain.rule.optimizer(),
            np.full((plain.fixed, plain.width), plain.initial),
        )
        options = {"init": ps.Constant(plain.initial), "counters": 1 << 18}
        if plain.fixed:
            self.insist(lambda: client.create_parameter(name, first, optimizer=optimizer))
        else:
            self.insist(
                lambda: client.create_table(name, plain.width, optimizer=optimizer, **options)
            )
        self.model[name], self._identities[name] = plain, object()

    def _create(self, client):
        if free := [name for name in _NAMES if name not in self.model]:
            name, random = self._random.choice(free), self._random
            plain = Plain(
                random.choice([2, 2, 1]), random.randint(0, 3), self._rule(), 5 * (name == "p")
            )
            self._declare(client, name, plain)
            self.events["created again"] += name in self._known
            if name not in self._known:
                assert name in self._bystander.parameters()
                self._bystander.pull(name, [0])
                self._known[name] = self._identities[name], plain.width

    def _push(self, client):
        gradients, merged = {}, {}
        for name, plain in self.model.items():
            if not plain.frozen and self._random.random() < 0.8:
                ids, values = self._rows(plain)
                gradients[name] = ps.GradientSlice(ids, values)
                if plain.fixed and self._random.random() < 0.7:
                    ids = np.arange(plain.fixed)
                    values = gradients[name] = np.ones((plain.fixed, plain.width)) + ids[:, None]
                merged[name] = [*zip(ids.tolist(), values, strict=True)]
        if self.workers > 1:
            ids, values = self._other_gradient(self._rounds)
            merged.setdefault("shared", []).extend(zip(ids.tolist(), values, strict=True))
            self._rounds += 1
        self.write(client, lambda: client.push(gradients))
        for name, pairs in merged.items():
            self.model[name].push(
                {i: sum(g for j, g in pairs if j == i) / self.workers for i, _ in pairs}
            )

    def _assign(self, client):
        plain, reset = self.model[name := self._name()], self._random.random() < 0.6
        ids, values = self._rows(plain)
        self.write(client, lambda: client.assign(name, ids, values, reset_state=reset))
        last = dict(zip(ids.tolist(), values, strict=True))
        plain.assign(last, last.values(), reset)
        self.events["reset rows"] += reset

    def _delete(self, client):
        plain = self.model[name := self._name(lambda _, plain: not plain.fixed)]
        ids, _ = self._rows(plain)
        self.write(client, lambda: client.delete(name, ids))
        self.events["delete"] += not plain.rows.keys().isdisjoint(ids.tolist())
        plain.delete(ids.tolist())

    def _alter(self, client):
        plain, random = self.model[name := self._name()], self._random
        if self._admits and not plain.fixed and random.random() < 0.5:
            self.insist(lambda: client.alter(name, min_count=3 - plain.min_count))
            plain.set_min_count(3 - plain.min_count)
            self.events["admission"] += 1
        elif not plain.fixed and random.random() < 0.25:
            max_age = random.choice([1, 2, None])
            self.insist(lambda: client.alter(name, max_age=max_age))
            plain.set_max_age(max_age)
            self.events["eviction"] += 1
        else:
            rule, reset = self._rule(random.choice([plain.rule.kind, None])), random.random() < 0.4
            if name != "shared" and random.random() < 0.2:
                rule, reset = None, False

            def alter():
                client.alter(name, optimizer=rule and rule.optimizer(), reset_state=reset)

            if not (reset or plain.keeps_state(rule)):
                with refused(ps.ConflictError, f"the change from {plain.rule} to {rule}"):
                    alter()
                return
            self.insist(alter)
            self.events[
                "thaw"
                if plain.frozen
                else "reset state"
                if reset
                else "alter"
                if rule
                else "freeze"
            ] += 1
            plain.set_rule(rule, reset)

    def _drop(self, client):
        if name := self._name(lambda name, _: name != "shared"):
            self.insist(lambda: client.drop(name))
            del self.model[name], self._identities[name]
            self.events["drop table"] += 1
            if self._random.random() < 0.6:
                self._create(client)
                self._stale(client)

    def _stale(self, client):
        """The bystander must not reach a name that was dropped after it had used it."""
        other = self._bystander
        for name, (identity, width) in self._known.items():
            if identity is not self._identities.get(name):
                with refused((ps.NotFoundError, ps.ConflictError), f"a write to the old {name!r}"):
                    self.write(other, lambda n=name, w=width: other.assign(n, [0], np.ones((1, w))))
                self.events["stale worker"] += 1

    def _save(self, client):
        random, path = self._random, f"/saves/{self.namespace}-{len(self._saves)}"
        names = random.sample([*self.model], random.randint(1, len(self.model)))
        names = names if random.random() < 0.3 else None
        base = random.choice([None, *self._saves, *[*self._saves][-1:] * 3])
        attachment = random.randbytes(random.choice([0, 0, 100]))
        self.insist(lambda: client._checkpoints.save(path, base, names, attachment))
        assert self.insist(lambda: client._checkpoints.attachment(path)).data == attachment
        self.events["attachment"] += bool(attachment)
        self._saves[path] = copy.deepcopy({name: self.model[name] for name in names or self.model})
        self.events["save names" if names else "increment" if base else "save"] += 1

    def _restore(self, client):
        if not self._saves:
            self._save(client)
            return
        random = self._random
        saved = self._saves[path := random.choice([*self._saves])]
        names = random.choice([None, random.sample([*saved], random.randint(1, len(saved)))])
        rename = {}
        if names and len(names) == 1 and not saved[names[0]].fixed and random.random() < 0.7:
            rename = {names[0]: random.choice(["a", "b", "copy"])}
        new = {rename.get(name, name): saved[name] for name in names or saved}
        if any(self.model.get(name, plain).width != plain.width for name, plain in new.items()):
            with refused(ps.ConflictError, "a restore of another width"):
                self.insist(lambda: client.restore(path, names=names, rename=rename))
            self.events["refused restore"] += 1
            return
        restored = self.insist(lambda: client.restore(path, names=names, rename=rename))
        assert sorted(restored) == sorted(new)
        self.model |= copy.deepcopy(new)
        self._identities = {name: object() for name in new} | self._identities
        self.events["rename" if rename else "restore"] += 1

    def _erase(self, client):
        plain, id_ = self.model["shared"], 1000 + self._random.randrange(100)
        secret = np.float32([[self._random.random(), self._random.random()]])
        self.write(client, lambda: client.assign("shared", [id_], secret))
        plain.assign([id_], secret, False)
        self._world.scheduler.sleep(self._random.choice([0.0, 0.3]))  # A snapshot may take it.
        self.write(client, lambda: client.delete("shared", [id_]))
        plain.delete([id_])
        self.insist(client.erase)
        disks = [self._world.disk, *self._world.private_disks()]
        for path, directory in [item for disk in disks for item in disk.directories.items()]:
            for name, inode in directory.files.items() if path.startswith("/state") else ():
                assert secret.tobytes() not in inode.data, f"{path}/{name} holds a deleted row"
        self.events["erase"] += 1

    def _check(self, client, name):
        plain, what = self.model[name], f"{name!r} of {self.namespace!r}"
        if plain.fixed:
            state = client.state(name)
            values = {"w": client.pull(name), **state}
            if plain.rule.alpha:
                values["ema"] = client.pull(name, source="ema")
            plain.check(what, {column: dict(enumerate(values[column])) for column in plain.columns})
        else:
            source = "ema" if plain.rule.alpha and self._random.random() < 0.5 else "weights"
            symbols, rows = STATE[plain.rule.kind], self._random.choice([4, None])
            batches = client.scan(name, state=True, source=source, batch_rows=rows)
            blocks = ((ids, [w, *map(state.get, symbols)]) for ids, w, state in batches)
            plain.check(what, _by_id(["ema" if source == "ema" else "w", *symbols], blocks))
            stored = client.contains(name, IDS)
            assert stored.tolist() == [id_ in plain.rows for id_ in IDS.tolist()]
            assert (client.pull(name, IDS[~stored]) == plain.initial).all()
            state = client.state(name)
            self.events["scan"] += 1
        assert state["step"] == plain.step, f"{what} is at step {state['step']}, not {plain.step}"


class Race(Workload):
    """One client pushes without a pause, while another edits and scans the same names.

    Each push has a column of "tally" to itself, which shows the rate that every row got it at. It
    also writes to "doomed" until that is dropped, and must never reach the table that replaces it.
    """

    namespace = "race"

    def __init__(self, world, allow):
        super().__init__(world, 2, "async")
        self._random, self._allow = world.random, allow
        self._pushes = self._random.randint(4, 10)
        self._eras = [
            (1.0, False)
        ]  # The rate after each edit begun, and whether it wipes the rows.
        self._settled = 0  # The last of them that is known to have taken effect.
        self._spans = []  # For each push, the first and last era that it may belong to.
        self._ready, self._began = world.threading.Event(), world.threading.Event()
        self._dropping = False

    def processes(self, cluster):
        return [lambda: self._edit(cluster), lambda: self._push(cluster)]

    def check(self, client):
        tally = -client.pull("tally", IDS)
        for push, (first, last) in enumerate(self._spans):
            wiped = max((era for era, (_, wipes) in enumerate(self._eras) if wipes), default=0)
            allowed = {self._eras[era][0] * (era >= wiped) for era in range(first, last + 1)}
            found = {*tally[:, push].tolist()}
            assert found <= allowed, f"push {push} has left {found}, but may only hold {allowed}"
            # A push that outlasts the drain may get two rates, but is never wiped in part.
            whole = len(found) == 1 or (not self._world.drains_fully and 0 not in found)
            assert whole, f"push {push} straddles an edit, with {found}"
            self.events["push during an edit"] += first < last
        if self._dropping:
            assert not client.contains("doomed", IDS).any(), "a stale worker wrote the new table"

    def check_saves(self):
        """Its one save is checked by being restored."""

    def _push(self, cluster):
        client = cluster.connect("pusher", namespace=self.namespace)
        self._ready.wait()
        client.pull("doomed", [0])
        self._began.set()
        doomed = {"doomed": ps.GradientSlice(IDS, np.ones((len(IDS), 1)))}
        while (push := len(self._spans)) < self._pushes:
            self._allow(1)
            first, values = self._settled, np.zeros((len(IDS), self._pushes))
            values[:, push] = 1
            gradients = {"tally": ps.GradientSlice(IDS, values), **doomed}
            try:
                self.write(client, lambda g=gradients: client.push(g))
            except ps.InvalidError as error:  # It must have changed nothing, so it is repeated.
                assert doomed and self._dropping and "dropped" in str(error), error
                doomed = {}
                self.events["stale worker"] += 1
            else:
                self._spans.append((first, len(self._eras) - 1))
            self._world.scheduler.sleep(self._random.choice([0.0, 0.0, 0.03]))
        client.close()

    def _edit(self, cluster):
        client, random = cluster.connect("editor", namespace=self.namespace), self._random
        self._churner = cluster.connect("churner", namespace=self.namespace)
        options = {"optimizer": ps.Sgd(1.0), "init": ps.Zeros()}
        rows = IDS, np.zeros((len(IDS), self._pushes))
        self.insist(lambda: client.create_table("tally", self._pushes, rows=rows, **options))
        self.insist(lambda: client.create_table("doomed", 1, **options))
        self.insist(lambda: client.save("/saves/race", names=["tally"]))
        self._ready.set()
        self._began.wait()
        for call in random.choices(["alter", "restore", "drop", "scan"], [3, 1, 1, 2], k=4):
            self._allow(1)
            self._world.scheduler.sleep(random.random() * 0.03)
            if call == "scan":
                self._scan(client)
            elif call == "drop":
                self._dropping = True
                self.insist(lambda: client.drop("doomed"))
                self.insist(lambda: client.create_table("doomed", 1, **options))
            elif call == "alter":
                self._eras.append((rate := len(self._eras) + 1.0, False))
                self.insist(lambda r=rate: client.alter("tally", optimizer=ps.Sgd(r)))
            else:
                self._eras.append((1.0, True))
                self.insist(lambda: client.restore("/saves/race"))
            self._settled = len(self._eras) - 1
        client.close()

    def _scan(self, client):
        """Rows come and go meanwhile, so that those which stay change their slots."""
        passing, seen, scheduler = 100 + np.arange(12), [], self._world.scheduler
        self.insist(lambda: client.create_table("churn", 1, optimizer=None))
        self.write(client, lambda: client.assign("churn", passing, np.ones((len(passing), 1))))
        self.write(client, lambda: client.assign("churn", IDS, np.ones((len(IDS), 1))))
        done = self._world.threading.Event()

        def churn():
            for ids in passing.reshape(3, -1):
                self.write(self._churner, lambda ids=ids: self._churner.delete("churn", ids))
            done.set()

        scheduler.spawn(scheduler.process, churn, self._random.random() * 0.01)
        for ids, _ in client.scan("churn", batch_rows=5):
            seen += ids.tolist()
        done.wait()
        assert len(seen) == len({*seen}) and {*seen} >= {*IDS.tolist()}, f"the scan gave {seen}"


def _by_id(columns, blocks):
    found = {column: {} for column in columns}
    for ids, values in blocks:
        for column, rows in zip(columns, values, strict=True):
            assert found[column].keys().isdisjoint(ids.tolist()), "a row has come twice"
            found[column].update(zip(ids.tolist(), rows, strict=True))
    return found
