"""TensorFlow's parameter servers, with each whole step in one `tf.function`."""

import numpy as np
import tensorflow as tf

from benchmarks import jobs, timing
from benchmarks.workload import EPSILON, LR, SHARDS, WIDTH, Workload

_WORKER = "/job:worker/replica:0/task:0/device:CPU:0"
_CLUSTER = tf.train.ClusterSpec(
    {"worker": ["127.0.0.1:29620"], "ps": [f"127.0.0.1:{29621 + i}" for i in range(SHARDS)]}
)
_INTRA_THREADS, _INTER_THREADS = 1, 2


def serve(index):
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=_INTRA_THREADS, inter_op_parallelism_threads=_INTER_THREADS
    )
    tf.distribute.Server(_CLUSTER, "ps", index, config=config).join()


def _server(index):
    return tf.device(f"/job:ps/replica:0/task:{index}/device:CPU:0")


class Client:
    tensor, numpy = staticmethod(tf.constant), staticmethod(np.asarray)

    def __init__(self, work):
        tf.config.threading.set_intra_op_parallelism_threads(_INTRA_THREADS)
        tf.config.threading.set_inter_op_parallelism_threads(_INTER_THREADS)
        tf.config.experimental_connect_to_cluster(_CLUSTER, job_name="worker")
        self._bounds, self._tables, self._pieces = work.bounds(), [], []
        for index in range(SHARDS):
            with _server(index):
                first = (
                    tf.cast(tf.range(*self._bounds[index : index + 2]) % 1000, tf.float32) * 1e-3
                )
                w = tf.Variable(tf.tile(first[:, None], [1, WIDTH]))
                # It has no epsilon but the accumulator's first value.
                self._tables.append((w, tf.Variable(tf.fill(w.shape, EPSILON**2))))
                piece = [len(work.dense) // SHARDS]
                self._pieces.append([tf.Variable(tf.zeros(piece)) for _ in "wmv"])
        sparse = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, WIDTH])]
        self.step = tf.function(self._step, sparse)
        self.dense_step = tf.function(self._dense_step, [tf.TensorSpec(work.dense.shape)])

    def _route(self, ids):
        """Each server's distinct ids, and each id's place in their concatenation."""
        distinct, inverse = tf.unique(ids)
        server = tf.cast(tf.clip_by_value(distinct // self._bounds[1], 0, SHARDS - 1), tf.int32)
        parts = tf.dynamic_partition(distinct, server, SHARDS)
        order = tf.concat(tf.dynamic_partition(tf.range(tf.size(distinct)), server, SHARDS), 0)
        local = [part - self._bounds[index] for index, part in enumerate(parts)]
        return local, tf.gather(tf.math.invert_permutation(order), inverse)

    def _step(self, ids, gradient):
        with tf.device(_WORKER):
            parts, inverse = self._route(ids)
            sizes, pulled, pushes = [tf.size(part) for part in parts], [], []
            for index, (w, _) in enumerate(self._tables):
                with _server(index):
                    pulled.append(w.sparse_read(parts[index]))
            rows = tf.gather(tf.concat(pulled, 0), inverse)
            with tf.control_dependencies([rows]):  # as in training: no gradient before the rows
                summed = tf.math.unsorted_segment_sum(
                    tf.identity(gradient), inverse, tf.add_n(sizes)
                )
            for index, g in enumerate(tf.split(summed, tf.stack(sizes), num=SHARDS)):
                w, h = (variable.handle for variable in self._tables[index])
                with _server(index):
                    pushes.append(
                        tf.raw_ops.ResourceSparseApplyAdagrad(
                            var=w, accum=h, lr=LR, grad=g, indices=parts[index]
                        )
                    )
            with tf.control_dependencies(pushes):
                return tf.identity(rows)

    def _dense_step(self, gradient):
        # Fixed powers spare it a step counter; the arithmetic per element is the same.
        adam = {"beta1": 0.9, "beta2": 0.999, "beta1_power": 0.9, "beta2_power": 0.999}
        with tf.device(_WORKER):
            pulled, pushes = [], []
            for index, (w, _, _) in enumerate(self._pieces):
                with _server(index):
                    pulled.append(w.read_value())
            value = tf.concat(pulled, 0)
            with tf.control_dependencies([value]):
                parts = tf.split(tf.identity(gradient), SHARDS)
            for index, g in enumerate(parts):
                w, m, v = (variable.handle for variable in self._pieces[index])
                with _server(index):
                    pushes.append(
                        tf.raw_ops.ResourceApplyAdam(
                            var=w, m=m, v=v, lr=LR, epsilon=1e-8, grad=g, **adam
                        )
                    )
            with tf.control_dependencies(pushes):
                return tf.identity(value)


def measure(data):
    for index in range(SHARDS):
        jobs.start_helper(f"{__name__}:serve", {"index": index})
    work = Workload.load(data)
    client = Client(work)
    return {
        "TensorFlow, tcp": timing.measure_sparse(client, work) | timing.measure_dense(client, work)
    }
