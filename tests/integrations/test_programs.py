import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=240, env=os.environ | environment
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def losses_of(example, ranks, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = python("-m", "allsum", "run", "-n", str(ranks), ROOT / "examples" / example, **hidden)
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_data_parallel_training_learns_as_one_rank_does(device):
    losses = losses_of("data_parallel.py", 2, device)
    assert losses[-1] < losses[0] / 10
    assert losses == pytest.approx(losses_of("data_parallel.py", 1, "cpu"), abs=1e-3)


def test_ddp_finds_the_backend_with_no_import():
    assert "import allsum" not in (ROOT / "examples" / "ddp.py").read_text()
    first, *_, last = losses_of("ddp.py", 2, "cpu")
    assert last < first / 10


def test_importing_pytorch_loads_next_to_nothing_of_allsum():
    loaded = python("-c", "import sys, torch; print(*(name for name in sys.modules if name.startswith('allsum')))")
    assert set(loaded.split()) == {"allsum", "allsum.errors", "allsum.integrations", "allsum.integrations.distributed"}


def test_a_sample_of_pytorchs_own_distributed_tests():
    names = [
        "test_accumulate_gradients_no_sync_allreduce_with_then_hook",
        "test_all_gather_coalesced_with_empty",
        "test_all_reduce_coalesced_max",
        "test_barrier_timeout_global",
        "test_batch_isend_irecv_gloo_tags",
        "test_ddp_logging_data_cpu",
        "test_DistributedDataParallelCPU",
        "test_scatter_checks",
        "test_send_recv_any_source",
        "test_sparse_all_reduce_sum",
    ]
    output = python("-m", "tests.integrations.distributed_suite", "--ranks=3", *names, PYTHONPATH=str(ROOT))
    assert output.endswith(f"\n{len(names)} passed\n")


ENDINGS = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("allsum")
rank, x = dist.get_rank(), torch.ones(4)
(dist.send, dist.recv)[rank](x, 1 - rank)
dist.irecv(torch.ones(4), 1 - rank)  # never answered
if sys.argv[1] == "raise" and rank == 0:
    time.sleep(600)
dist.all_reduce(x, async_op=True)  # never awaited
if sys.argv[1] == "raise":
    raise KeyError("mine")
"""


@pytest.mark.parametrize("ending", ["return", "raise"])
def test_a_rank_exits_with_calls_unfinished_and_its_group_not_destroyed(tmp_path, ending):
    (script := tmp_path / "script.py").write_text(ENDINGS)
    command = [sys.executable, "-m", "allsum", "run", "-n", "2", script, ending]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == (ending == "raise"), result.stderr
    assert ("KeyError: 'mine'" in result.stderr) == (ending == "raise")
    assert "allsum.errors" not in result.stderr
