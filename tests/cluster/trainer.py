"""A worker that trains all the time, and answers each word on its input with a line of JSON."""

import hashlib
import json
import queue
import sys
import time

import ps
from tests.cluster.support import Adam, in_thread

PATIENCE = 240  # This is long enough for a test to bring the cluster up again.


def digest(bits):
    return hashlib.sha256(b"".join(bits[key] for key in sorted(bits))).hexdigest()


def train(run, marks):
    """Trains until it gets None. Each other mark is a queue, to be told of five more steps."""
    while True:
        try:
            mark = marks.get(timeout=0.02)  # This bounds the length of the undisturbed run.
        except queue.Empty:
            run.step()
            continue
        if mark is None:
            return [run.steps, digest(run.bits())]
        for _ in range(5):
            run.step()
        mark.put(run.steps)


def main():
    with (
        ps.connect(sys.argv[1], timeout=PATIENCE) as client,
        ps.connect(sys.argv[1], timeout=PATIENCE) as watcher,
    ):
        marks, reached = queue.Queue(), queue.Queue()
        training = in_thread(train, Adam(client), marks)
        for word in map(str.strip, sys.stdin):
            if word == "status":
                answer = watcher.status()
            elif word == "step":
                marks.put(reached)
                while reached.empty() and not training.done():
                    time.sleep(0.01)
                answer = training.result() if training.done() else reached.get()
            else:
                marks.put(None)
                answer = training.result()
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
