"""TensorFlow's sparse Ftrl, in one process on one thread."""

import numpy as np
import tensorflow as tf

from benchmarks import timing
from benchmarks.workload import L1, L2, LR, Workload, first_rows


def measure(data):
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    work = Workload.load(data)
    w = tf.Variable(first_rows(np.arange(work.rows)))
    n, z = (tf.Variable(tf.zeros(w.shape)) for _ in range(2))
    batches, gradient = [tf.constant(ids) for ids in work.ids], tf.constant(work.gradient)
    rule = {"lr": LR, "l1": L1, "l2": L2 / 2, "lr_power": -0.5}  # it doubles its l2

    def update(k):
        distinct, inverse = tf.unique(batches[k])
        summed = tf.math.unsorted_segment_sum(gradient, inverse, tf.size(distinct))
        tf.raw_ops.ResourceSparseApplyFtrl(
            var=w.handle, accum=n.handle, linear=z.handle, grad=summed, indices=distinct, **rule
        )

    results = timing.measure_kernel("ftrl", work, lambda k: w.sparse_read(batches[k]), update)
    return {"TensorFlow": results}
