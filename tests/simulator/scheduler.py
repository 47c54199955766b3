"""Threads and time in one real thread. A seed decides who runs next, and nothing else does."""

import heapq
import itertools
from collections import deque

import greenlet


class Killed(BaseException):
    """Unwinds the threads of a process that has died."""


class Process:
    def __init__(self, name):
        self.name = name
        self.alive = True
        self.machine = None  # Only the servers of a cluster with several hosts have one.
        self.closing = False  # A worker's heartbeat has stopped.
        self.paused_until = 0.0
        self.fuse = None  # called at each of its steps
        self.tasks = {}  # an ordered set
        self.on_death = []

    def __repr__(self):
        return self.name


class Task(greenlet.greenlet):
    def __init__(self, process, function, parent):
        super().__init__(function, parent)
        self.process = process
        self.turn = 0  # wake-ups meant for an earlier sleep are ignored

    def end(self):
        # greenlet can keep a finished task from the collector, which would keep the whole run.
        del self.process.tasks[self], self.process


class Scheduler:
    """Also the `Clock`. An exception that ends a thread ends the run."""

    def __init__(self, random):
        self.random = random
        self.now = 0.0
        self.yield_rate = 0.3  # Another thread gets a turn at this share of the steps and locks.
        self.processes = []
        self._main = greenlet.getcurrent()
        self._queue = []
        self._order = itertools.count()

    @property
    def process(self):
        return greenlet.getcurrent().process

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.suspend(seconds)

    def start_process(self, name, function, delay=0.0):
        process = Process(name)
        self.processes.append(process)
        self.spawn(process, function, delay)
        return process

    def spawn(self, process, function, delay=0.0):
        def run():
            try:
                function()
            except Killed:
                pass
            except Exception:
                if process.alive:  # or else it is clean-up code tripping over the unwinding
                    raise
            finally:
                task.end()

        task = Task(process, run, self._main)
        process.tasks[task] = None
        self.wake(task, delay)

    def wake(self, task, delay=0.0):
        when = self.now + max(delay, 0.0) + self.random.random() * 2e-5
        heapq.heappush(self._queue, (when, next(self._order), task, task.turn))

    def suspend(self, timeout=None):
        """Until `wake`, or the timeout."""
        task = greenlet.getcurrent()
        if task.process.alive:
            if timeout is not None:
                self.wake(task, timeout)
            self._main.switch()
        if not task.process.alive:
            raise Killed

    def maybe_yield(self):
        if self.random.random() < self.yield_rate:
            self.suspend(self.random.random() * 1e-3)

    def step(self, what):
        """One step of the current process on the disk or the network, where a fault may strike."""
        process = greenlet.getcurrent().process
        if process.alive and process.fuse:
            process.fuse(what)
        if not process.alive:
            raise Killed
        if process.paused_until > self.now:
            self.suspend(0.0)
        self.maybe_yield()

    def check_alive(self):
        if not self.process.alive:
            raise Killed

    def kill(self, process):
        """From now on its threads can only unwind: every disk and network call stops them."""
        if process.alive:
            process.alive = False
            for callback in list(process.on_death):
                callback()
            for task in process.tasks:
                self.wake(task)

    def run(self, finished, limit):
        while not finished():
            assert self._queue, "every thread is waiting, and none has a timeout"
            when, _, task, turn = heapq.heappop(self._queue)
            if turn != task.turn or task.dead:
                continue
            self.now = max(self.now, when)
            assert self.now < limit, f"not finished after {limit} simulated seconds"
            if task.process.alive and task.process.paused_until > self.now:
                self.wake(task, task.process.paused_until - self.now)
                continue
            task.turn += 1
            if task or task.process.alive:
                task.switch()
            else:  # never started
                task.throw()
                task.end()

    def close(self):
        for process in self.processes:
            process.alive = False
        for process in self.processes:
            for task in list(process.tasks):
                task.throw(Killed if task else greenlet.GreenletExit)


class Waiters:
    """Threads that wait for something to become true."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._tasks = deque()

    def wait(self, ready, timeout=None):
        scheduler, task = self._scheduler, greenlet.getcurrent()
        end = None if timeout is None else scheduler.now + timeout
        while not (result := ready()) and (end is None or scheduler.now < end):
            self._tasks.append(task)
            try:
                scheduler.suspend(None if end is None else end - scheduler.now)
            finally:
                self._tasks.remove(task)
        return result

    def wake(self):
        for task in self._tasks:
            self._scheduler.wake(task)
