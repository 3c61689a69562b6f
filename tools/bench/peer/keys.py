"""Times a round of many small keys under `lockstep launch`. Its argument is their number."""

import json
import statistics
import sys
import time

import lockstep
import numpy as np

ROUNDS, VALUES, RATE = 12, 16, 0.125

kv = lockstep.create("dist_sync")
keys = list(range(int(sys.argv[1])))
gradients = [np.full(VALUES, key, np.float32) for key in keys]
weights = [np.zeros(VALUES, np.float32) for _ in keys]
kv.init(keys, weights)
kv.set_optimizer("sgd", lr=RATE)
times = []
for _ in range(ROUNDS):
    start = time.perf_counter()
    kv.pushpull(keys, gradients, out=weights)
    times.append(time.perf_counter() - start)
np.testing.assert_array_equal(weights, -ROUNDS * RATE * kv.num_workers * np.array(gradients))
if kv.rank == 0:
    print(json.dumps({"milliseconds": 1e3 * statistics.median(times[2:])}))
