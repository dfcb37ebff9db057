"""Run PyTorch's own `distributed_test` on CPU ranks: python -m tests.integrations.distributed_suite [TEST ...]

That module skips many tests on any backend but the ones that it names. So it is loaded as if for Gloo, and only then
given another backend. Ranks are forked, which saves importing PyTorch again for each test.
"""

import argparse
import collections
import multiprocessing
import os
import sys
import tempfile
import unittest

ONLY_FOR_GLOO = "test_monitored_barrier"  # PyTorch refuses that call on every other backend


def load(backend, ranks, as_if, folder):
    os.environ.update(BACKEND=as_if, WORLD_SIZE=str(ranks), INIT_METHOD=f"file://{folder}/store")
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import torch._dynamo  # noqa: F401
    from torch.testing._internal.distributed import distributed_test

    import allsum.integrations.distributed.group
    import allsum.integrations.torch  # noqa: F401
    from allsum.integrations.distributed.extension import load_extension

    load_extension()
    os.environ["BACKEND"] = distributed_test.BACKEND = backend

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            distributed_test.INIT_METHOD = os.environ["INIT_METHOD"]  # a new file for each test
            self._start_processes(multiprocessing.get_context("fork").Process)

        def _test_accumulate_gradients_no_sync(self, *args, **kwargs):
            distributed_test.BACKEND = as_if  # it builds its model by that name. The group is already made
            super()._test_accumulate_gradients_no_sync(*args, **kwargs)

    return Suite


def outcome_of(test):
    test.run(result := unittest.TestResult())
    if not result.wasSuccessful():
        return "failed", (result.errors + result.failures)[0][1]
    return "skipped" if result.skipped else "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", help="all, by default")
    parser.add_argument("--backend", default="allsum", help="or gloo, to compare")
    parser.add_argument("--ranks", type=int, default=8, help="fewer than 8 skips the tests of sub-groups")
    parser.add_argument("--as-if", default="gloo", help="or mpi, whose tests include all-to-all")
    options = parser.parse_args()
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        suite = load(options.backend, options.ranks, options.as_if, folder)
        suite.setUpClass()
        for name in options.tests or unittest.defaultTestLoader.getTestCaseNames(suite):
            outcome, trace = outcome_of(suite(name))
            if outcome == "failed" and name.startswith(ONLY_FOR_GLOO) and options.backend != "gloo":
                outcome, trace = "only for Gloo", ""
            counts[outcome] += 1
            print(f"{name}: {outcome}\n{trace}".rstrip(), flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    sys.exit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
