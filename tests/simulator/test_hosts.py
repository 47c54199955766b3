"""Losses beyond what the copies can cover, which must be reported and never papered over."""

from dataclasses import replace
from unittest import mock

import pytest

import ps
from ps.coordinator import takeover
from ps.coordinator.keeper import Keeper
from ps.coordinator.records import CopyRecord
from ps.coordinator.repair import Repairer
from ps.protocol.copies import CopyId
from tests import training
from tests.simulator.disk import Disk
from tests.simulator.hosts import STATE, HostedCluster, Machine
from tests.simulator.world import World


class Site:
    """Four hosts with one shard, which has two copies away from the head and has had a push."""

    def __init__(self, world):
        self.world, self.sleep = world, world.scheduler.sleep
        self.machines = [Machine(world, f"host{n}") for n in range(4)]
        self.cluster = HostedCluster(world, "run", 1, self.machines, replicas=2)
        self.client = self.cluster.connect("worker", timeout=60)
        training.counter(self.client)
        self.client.drain("host0")
        self.client.push(training.ones([1]))
        self.holders = [self.cluster._places[copy][0] for copy in self.cluster.current]
        (self.spare,) = {*self.machines[1:]} - {*self.holders}

    def switch_off(self, machine):
        machine.is_up, machine.id = False, None
        for process in list(machine.processes):
            self.world.scheduler.kill(process)

    def boot(self, machine):
        machine.is_up = True
        self.cluster.join(machine)

    def cut_off_head(self, seconds):
        """Returns the time at which its messages reach the other hosts again."""
        (head, *others), end = self.machines, self.world.scheduler.now + seconds
        for other in others:
            self.world.network.silent[head, other] = end
        return end

    def count(self):
        return self.client.pull("count", [1]).item()


def scenario(function):
    def test():
        world = World(0)
        world.run(lambda: function(Site(world)))

    return test


@scenario
def test_a_shard_that_has_lost_every_disk_serves_nothing_and_says_why(site):
    for machine in site.holders:
        site.switch_off(machine)
        machine.disk = Disk()
    for machine in site.holders:
        site.boot(machine)
    with pytest.raises(ps.UnavailableError, match=r"has the disk with shard-0000.*a checkpoint"):
        site.count()


@scenario
def test_a_copy_that_was_not_level_never_takes_over(site):
    stale, level = site.holders
    site.switch_off(stale)
    site.client.push(training.ones([1]))
    site.switch_off(level)
    site.boot(stale)
    with pytest.raises(ps.UnavailableError):
        site.count()
    site.boot(level)
    assert site.count() == 2


@scenario
def test_workers_wait_for_a_copy_that_is_away_when_the_other_is_damaged(site):
    away, damaged = site.holders
    for machine in site.holders:
        site.switch_off(machine)
    for path in [path for path in damaged.disk.directories if path.startswith(f"{STATE}/shard")]:
        del damaged.disk.directories[path]
    site.boot(damaged)
    site.world.scheduler.start_process("operator", lambda: site.boot(away), 30.0)
    assert site.count() == 1


@scenario
def test_an_empty_head_starts_no_new_cluster_while_the_other_hosts_are_silent(site):
    site.cluster.kill_all()
    site.machines[0].disk = Disk()
    site.cut_off_head(100)
    cluster = site.cluster.succeeded_by("again", site.machines)
    site.sleep(150)
    assert "holds a cluster on host1, host2, host3, which does not" in cluster.refusals[0]
    assert site.count() == 1


@scenario
def test_nor_does_it_when_they_fall_silent_after_their_first_answer(site):
    site.cluster.kill_all()
    site.machines[0].disk = Disk()
    collect = takeover._collect_promises

    def cut_and_collect(*arguments):
        site.cut_off_head(30)
        return collect(*arguments)

    with mock.patch.object(takeover, "_collect_promises", cut_and_collect):
        cluster = site.cluster.succeeded_by("again", site.machines)
        site.sleep(5)
    site.sleep(50)
    assert "holds a cluster on host1, host2, host3, which does not" in cluster.refusals[0]
    assert site.count() == 1


@scenario
def test_a_lost_copy_is_retired_before_its_successor_is_placed(site):
    """Until then its host looks taken, and here the only other one is the primary's."""
    site.client.drain(site.spare.name)
    retire, state_file = Repairer._retire, site.cluster.latest._state_file
    overtaken, disks = [True], []

    def retire_at_the_second_attempt(*arguments):
        if not (overtaken and overtaken.pop()):
            retire(*arguments)

    with mock.patch.object(Repairer, "_retire", retire_at_the_second_attempt):
        backup = state_file.state.shard_record(0).backups[0]
        site.cluster.current[0, backup.number].paused_until = site.world.scheduler.now + 60
        site.client.push(training.ones([1]))
        for _ in range(300):
            site.sleep(0.1)
            copies = state_file.state.shard_record(0).copies
            disks.append([one.disk for one in copies if one.disk and one.number != backup.number])
    assert not overtaken and len(disks[-1]) == 2
    assert all(len({*some}) == len(some) for some in disks)


@scenario
def test_a_copy_whose_host_fell_silent_does_not_start_beside_the_primary(site):
    repairer, state_file = site.cluster.latest._repairer, site.cluster.latest._state_file
    site.world.network.silent[site.machines[0], site.spare] = site.world.scheduler.now + 60
    site.sleep(5)
    repairer._settings = replace(repairer._settings, replicas=3)
    added = CopyRecord(7, member=False, blank=True)
    repairer._registry.change(0, lambda record: record.with_copy(added))
    site.sleep(1)
    assert not state_file.state.shard_record(0).copy(7).disk
    assert "has a copy of this shard" in repairer._registry.failure(CopyId(0, 7))


@scenario
def test_erasing_waits_for_a_live_host_that_is_silent(site):
    end = site.world.network.silent[site.machines[0], site.spare] = site.world.scheduler.now + 20
    site.sleep(5)
    site.client.erase()
    assert site.world.scheduler.now > end


@scenario
def test_a_restarted_coordinator_answers_nobody_until_a_quorum_has_its_state(site):
    """Its own disk may have a change of members that no later launch would find."""
    end = site.cut_off_head(40)
    site.world.scheduler.kill(site.cluster.coordinator)
    site.cluster.connect("newcomer")
    assert site.world.scheduler.now > end
    assert site.count() == 1


def test_a_mirror_from_before_any_shard_served_starts_no_new_cluster_by_itself():
    """One host missed every change but the first, and the next launch's Ray has only that one."""
    world = World(0)

    def run():
        machines = head, behind, _ = [Machine(world, f"host{n}") for n in range(3)]
        write = Keeper._write

        def write_only_the_first(keeper, disk, message):
            if disk.stamp and world.scheduler.process.machine is behind:
                raise ps.UnavailableError("no answer in time")
            write(keeper, disk, message)

        with mock.patch.object(Keeper, "_write", write_only_the_first):
            cluster = HostedCluster(world, "run", 1, machines, replicas=2)
            client = cluster.connect("worker", timeout=60)
            training.counter(client)
            client.push(training.ones([1]))
            cluster.kill_all()
        cluster = cluster.succeeded_by("again", [behind])
        world.scheduler.sleep(5)
        assert "on 3 hosts, and 2 of them are not among this launch's" in cluster.refusals[0]
        cluster.join(head)
        assert cluster.connect("reader", timeout=60).pull("count", [1]).item() == 1

    world.run(run)
