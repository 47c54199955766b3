"""A worker that adds 1 to every row until its input closes, and then prints how often it did."""

import select
import sys

import numpy as np

import ps

IDS = np.arange(500)


def create(client):
    client.create_table("counts", 4, optimizer=ps.Sgd(lr=1.0), init=ps.Zeros())


def main():
    with ps.connect(sys.argv[1], timeout=120) as client:
        create(client)
        acknowledged = 0
        while not acknowledged or not select.select([sys.stdin], [], [], 0.01)[0]:
            client.push({"counts": ps.GradientSlice(IDS, np.full((len(IDS), 4), -1.0))})
            acknowledged += 1
            if acknowledged == 1:
                print("pushing", flush=True)
        print(acknowledged)


if __name__ == "__main__":
    main()
