"""Every rank dies a number of times, at random moments of start-up, calls and `heal`. Then all must still agree.

allsum run -n 4 --replace 100 tests/launch/random_deaths.py DEATHS_OF_EACH SEED
"""

import importlib
import os
import random
import signal
import sys
import threading

import numpy as np

import allsum
from allsum.collectives.startup import init

if __name__ == "__main__":
    deaths, life = int(sys.argv[1]), int(os.environ["ALLSUM_REPLACED"])
    chance = random.Random(f"{sys.argv[2]} {os.environ['RANK']} {life}")
    if os.environ["GROUP_WORLD_SIZE"] != "1":
        importlib.import_module("torch.distributed")  # or most deaths would come during this
    if life < deaths:
        seconds = chance.expovariate(chance.choice([30, 3, 0.5]))
        threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()
    comm = init(device="cpu", timeout=60)
    while True:
        try:
            pair = comm.split(comm.rank // 2)
            while comm.all_reduce(life, "min") < deaths:
                assert pair.all_reduce(np.full(5000, comm.rank)).tolist() == [sum(pair.world_ranks)] * 5000
                assert len({tuple(each) for each in comm.all_gather_object(comm.new_ranks)}) == 1
            break
        except allsum.RankLostError:
            comm = comm.heal()
    print(f"rank {comm.rank} ended in life {life}")
