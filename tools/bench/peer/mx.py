"""MXNet 1.9.1's dist_sync, with SGD and momentum on its servers. Every node runs this, and DMLC_ROLE says as what.

python mx.py round MEGABYTES STEPS      ms for one push and one pull
python mx.py keys COUNT STEPS           the same for so many keys of 16 values
python mx.py lenet GLOBAL_BATCH STEPS   samples/s
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import mxnet as mx  # A scheduler or a server runs to its end inside this import.

SGD = {"learning_rate": 1e-3, "momentum": 0.9}


def median_seconds(step: Callable[[], None], steps: int) -> float:
    times = []
    for _ in range(steps + 2):
        start = time.perf_counter()
        step()
        mx.nd.waitall()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def round_of(kv: Any, num_keys: int, values: int) -> Callable[[], None]:
    keys = list(range(num_keys))
    weights, gradients = ([mx.nd.zeros(values) for _ in keys] for _ in range(2))
    kv.init(keys, weights)
    kv.set_optimizer(mx.optimizer.SGD(**SGD))

    def step() -> None:
        kv.push(keys, gradients)
        kv.pull(keys, out=weights)

    return step


def lenet_step(kv: Any, global_batch: int) -> Callable[[], None]:
    layers = mx.gluon.nn
    model = layers.HybridSequential()
    for channels in (6, 16, 120):
        model.add(layers.Conv2D(channels, 3, padding=1, activation="relu"), layers.MaxPool2D(2))
    model.add(layers.Dense(10))
    model.initialize()
    model.hybridize(static_alloc=True, static_shape=True)
    x, y = (
        mx.nd.random.uniform(shape=(global_batch // kv.num_workers, 1, 28, 28)),
        mx.nd.zeros(global_batch // kv.num_workers),
    )
    model(x)
    loss_of = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = mx.gluon.Trainer(model.collect_params(), "sgd", SGD, kvstore=kv)

    def step() -> None:
        with mx.autograd.record():
            loss = loss_of(model(x), y)
        loss.backward()
        trainer.step(global_batch)

    return step


def main() -> None:
    job, size, steps = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
    kv = mx.kv.create("dist_sync")
    if job == "lenet":
        value = size / median_seconds(lenet_step(kv, int(size)), steps)
    else:
        step = round_of(kv, int(size), 16) if job == "keys" else round_of(kv, 1, int(size * 250_000))
        value = 1e3 * median_seconds(step, steps)
    if kv.rank == 0:
        print(json.dumps({"value": value}), flush=True)


if __name__ == "__main__":
    main()
