"""A model that is split across all ranks trains through deaths, and ends with the bits of a run with none.

    allsum run -n 4 examples/train_and_heal.py
    allsum run -n 4 --replace 3 examples/train_and_heal.py --kill 2@15 --kill 0@42 --kill 3@77

Each rank holds some columns of the weights, so the job cannot go on without any of them. Every ten steps the ranks give
each other a snapshot. After `heal` they go back to the newest that any of them has.
"""

import argparse
import hashlib
import os
import signal

import numpy as np

import allsum

COLUMNS_ON_EACH, BATCH, LEARNING_RATE, STEPS_BETWEEN_SNAPSHOTS = 8, 64, 0.2, 10


def trained(comm: allsum.Communicator, shard: np.ndarray, step: int) -> np.ndarray:
    """One step of a linear model on its squared error."""
    width = comm.size * COLUMNS_ON_EACH
    batch = np.random.default_rng(step).standard_normal((BATCH, width), "float32")
    targets, own = batch @ np.linspace(-1, 1, width, dtype="float32"), np.hsplit(batch, comm.size)[comm.rank]
    predictions = comm.all_reduce(allsum.to_device(own @ shard, comm.device))
    comm.synchronize()  # until this returns, a GPU call's result may be undefined
    return shard - LEARNING_RATE / BATCH * (own.T @ (allsum.to_device(predictions, "cpu") - targets))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--kill", action="append", default=[], metavar="RANK@STEP", help="that rank kills itself then")
    options = parser.parse_args()

    comm = allsum.init()
    kills = [] if comm.rank in comm.new_ranks else options.kill
    snapshot = 0, np.zeros(comm.size * COLUMNS_ON_EACH, "float32")
    while True:
        try:
            # A replacement has only the snapshot of step 0, and the survivors may differ by one.
            start, weights = snapshot = max(comm.all_gather_object(snapshot), key=lambda each: each[0])
            if comm.new_ranks and comm.rank == 0:
                print(f"ranks {comm.new_ranks} are new; going on from step {start}")
            shard = np.split(weights, comm.size)[comm.rank]
            for step in range(start, options.steps):
                if f"{comm.rank}@{step}" in kills:
                    os.kill(os.getpid(), signal.SIGKILL)
                shard = trained(comm, shard, step)
                if (step + 1) % STEPS_BETWEEN_SNAPSHOTS == 0:
                    snapshot = step + 1, comm.all_gather(shard)
            weights = comm.all_gather(shard)
            comm.check_same(weights)
            break
        except (allsum.RankLostError, allsum.RankTimeoutError):
            comm = comm.heal()

    if comm.rank == 0:
        error = np.abs(weights - np.linspace(-1, 1, weights.size)).max()
        print(f"error {error:.1e} after {options.steps} steps; weights {hashlib.sha256(weights).hexdigest()[:16]}")
    comm.close()


if __name__ == "__main__":
    main()
