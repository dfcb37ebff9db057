"""The scripts in examples/frameworks train on the backend. Ranks see different data, and must end with one model."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[2] / "examples" / "frameworks"
LOCAL = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}

# On the CPU, DeepSpeed would first spend minutes compiling collectives for inference, which training never calls.
WITHOUT_ITS_OWN = """
import runpy, sys, deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
runpy.run_path(sys.argv[1])
"""


def run(folder, *arguments):
    command = [sys.executable, "-m", "allsum", "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, env=os.environ | LOCAL, cwd=folder)


def assert_two_ranks_learnt_the_same(result, label):
    losses = re.findall(f"{label}: loss (.+)", result.stdout)
    assert len(losses) == 2, result.stdout + result.stderr
    assert losses[0] == losses[1]
    assert float(losses[0]) < 0.5  # they start above 2.5


@pytest.mark.parametrize(
    ("recipe", "package"),
    [("trainer", "accelerate"), ("accelerate", "accelerate"), ("lightning", "lightning"), ("deepspeed", "deepspeed")],
)
def test_a_framework_trains(tmp_path, recipe, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    (wrapper := tmp_path / "wrapper.py").write_text(WITHOUT_ITS_OWN)
    result = run(tmp_path, "-n", "2", *[wrapper] * (recipe == "deepspeed"), RECIPES / f"with_{recipe}.py")
    assert_two_ranks_learnt_the_same(result, "allsum")
    assert result.returncode == 0, result.stderr


def test_survivors_go_on(tmp_path):
    assert_two_ranks_learnt_the_same(run(tmp_path, "-n", "3", "--keep-going", RECIPES / "survivors.py", "1"), "2 ranks")
