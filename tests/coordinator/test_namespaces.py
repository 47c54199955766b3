"""Jobs that share a cluster, and use the same names in namespaces of their own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ps
from tests import training
from tests.local import LocalCluster
from tests.scans import scanned
from tests.training import counter, ones

JOBS = {"default": 2, "exp.1": 3}  # The number of workers in each.


def run(cluster, jobs, meanwhile=lambda step: None):
    """Runs each job in the namespace that it is mapped to. Returns the models by job."""

    def work(job, rank):
        options = {"mode": "sync", "rank": rank, "workers": JOBS[job], "namespace": jobs[job]}
        with cluster.connect(**options) as client:
            training.create(client)
            for step in range(6):
                client.push(training.gradients(step + 60 * rank + 600 * JOBS[job]))
                if (job, rank) == ("default", 0):
                    meanwhile(step)
            return training.everything(client)

    with ThreadPoolExecutor(5) as pool:
        futures = {job: [pool.submit(work, job, r) for r in range(JOBS[job])] for job in jobs}
        return {job: [future.result() for future in own][-1] for job, own in futures.items()}


def test_two_synchronous_jobs_end_as_each_does_alone(tmp_path):
    alone = {}
    for job in JOBS:
        with LocalCluster(1) as cluster:
            alone |= run(cluster, {job: "default"})
    assert training.differences(*alone.values())
    with LocalCluster(2) as cluster, cluster.connect(namespace="third") as operator:
        counter(operator, "adam")
        events = [
            lambda: operator.save(tmp_path),
            lambda: cluster.restart(0),
            lambda: operator.scale(3),
            lambda: operator.restore(tmp_path),
            operator.erase,
            lambda: operator.drop("adam"),
        ]
        together = run(cluster, {job: job for job in JOBS}, lambda step: events[step]())
    for job in JOBS:
        assert not training.differences(together[job], alone[job])


def test_names_groups_saves_and_status_are_each_namespaces_own(connect, transport, tmp_path):
    one = connect("a", transport=transport, mode="sync", workers=1)
    two = connect("b", transport=transport, max_staleness=3, workers=1)
    counter(one)
    counter(one, "only")
    counter(two, dim=2)
    one.push(ones([1, 2]))
    two.push(ones([2], dim=2))
    with pytest.raises(ps.NotFoundError, match=f"'only' in the namespace '{two.namespace}'"):
        two.pull("only", [1])
    one.save(tmp_path / "one")
    assert [*ps.load(tmp_path / "one").parameters()] == ["count", "only"]
    with pytest.raises(ps.ConflictError, match="another namespace"):
        two.save(tmp_path / "two", base=tmp_path / "one")
    one.delete("count", [2])
    assert scanned(two, "count") == {2: [1, 1]}
    two.push(ones([2], dim=2))
    assert one.restore(tmp_path / "one") == ["count", "only"]
    assert (scanned(one, "count"), scanned(two, "count")) == ({1: [1], 2: [1]}, {2: [2, 2]})
    status = two.status()
    assert (status["namespace"], [*status["parameters"]]) == (two.namespace, ["count"])
    assert (status["parameters"]["count"]["step"], status["checkpoint"]["path"]) == (2, None)
    theirs = status["namespaces"][one.namespace]
    assert (theirs["parameters"]["count"]["rows"], theirs["group"]) == (2, one.status()["group"])
    assert theirs["checkpoint"]["path"] == str(tmp_path / "one")
    assert None is not theirs["group"] != status["group"] is not None
    one.drop("count")
    assert scanned(two, "count") == {2: [2, 2]}


def test_no_name_of_the_default_namespace_reaches_into_another(connect, shared_cluster):
    counter(client := connect())
    with shared_cluster.connect() as default:
        key = f"\0{client.namespace}\0count"
        for call in (default.drop, default.scan, lambda name: counter(default, name)):
            with pytest.raises(ps.InvalidError):
                call(key)
    assert [*client.parameters()] == ["count"]


def test_the_variable_chooses_the_namespace_unless_one_is_given(shared_cluster, monkeypatch):
    for variable, given, expected in (
        ("x", None, "x"),
        ("x", "default", "default"),
        ("", None, "default"),
    ):
        monkeypatch.setenv("SHARDWELL_NAMESPACE", variable)
        with shared_cluster.connect(namespace=given) as client:
            assert client.namespace == client.status()["namespace"] == expected


@pytest.mark.parametrize("bad", ["", "~", "..", "a/b", "a b", "a\n", "a\0", "é", "a" * 64, 7, b"a"])
def test_a_bad_namespace_is_refused(shared_cluster, bad):
    with pytest.raises(ps.InvalidError, match="a namespace has 1 to 63"):
        shared_cluster.connect(namespace=bad)
