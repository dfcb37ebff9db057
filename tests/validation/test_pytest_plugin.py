"""The plugin, in pytest runs of their own."""

import functools
import os
import subprocess
import sys

import pytest

from allsum.validation import gpu_count, has_n_gpus

TESTS = """
import sys, pytest

def test_light():
    assert "numpy" not in sys.modules

@pytest.mark.gpus(0)
def test_none():
    pass

@pytest.mark.gpus(2)
def test_two():
    assert False

@pytest.mark.gpus
def test_default():
    assert False
"""


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "test_user.py").write_text(TESTS)

    def run(*flags, **environment):
        command = [sys.executable, "-m", "pytest", "-rs", "--strict-markers", *flags]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, timeout=120
        )

    return run


@pytest.fixture
def run_alone(run_pytest):
    """Without the other installed plugins, some of which import NumPy."""
    return functools.partial(run_pytest, "-p", "allsum.validation.pytest_plugin", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_it_loads_by_itself_and_skips_with_the_reason(run_pytest):
    result = run_pytest("-k", "not test_light", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stdout
    assert "1 passed, 2 skipped" in result.stdout
    assert "needs 2 GPU(s); CUDA not available" in result.stdout


def test_it_does_not_import_numpy(run_alone):
    assert "2 passed, 2 skipped" in run_alone(CUDA_VISIBLE_DEVICES="").stdout


def test_require_gpu_fails_the_run_without_one(run_pytest):
    result = run_pytest("--require-gpu", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--require-gpu: needs 1 GPU(s); CUDA not available" in result.stderr


@pytest.mark.gpus(1)
def test_with_one_gpu_its_tests_run_and_those_for_two_skip(run_alone):
    result = run_alone("--require-gpu", CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    assert "1 failed, 2 passed, 1 skipped" in result.stdout
    assert "needs 2 GPU(s); found 1" in result.stdout


def test_has_n_gpus_agrees_with_the_count():
    assert has_n_gpus(gpu_count())
    assert not has_n_gpus(gpu_count() + 1)
