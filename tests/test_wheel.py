import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP, ALONE = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation")


def run(folder, *command, **environment):
    options = {"cwd": folder, "env": os.environ | environment, "timeout": 240, "text": True}
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)


def output_of(folder, *command, **environment):
    result = run(folder, *command, **environment)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture
def source(tmp_path):
    shutil.copytree(ROOT / "allsum", tmp_path / "source/allsum", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("way", ["a wheel", "a git URL"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source, way):
    if way == "a wheel":
        output_of(tmp_path, *PIP, "wheel", *ALONE, source)
        (package,) = tmp_path.glob("allsum-*-cp311-abi3-linux_*.whl")
        headers = {str(path.relative_to(ROOT)) for path in (ROOT / "allsum").rglob("*.[ch][up][hp]")}
        assert headers <= set(zipfile.ZipFile(package).namelist())
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-mall"]):
            output_of(source, "git", *command)
        package = f"git+{source.as_uri()}"
    output_of(tmp_path, *PIP, "install", *ALONE, "--target", "site", package)

    site = str(tmp_path / "site")
    path = os.pathsep.join([site, *(entry for entry in sys.path if entry and Path(entry) != ROOT)])
    where = "from allsum.runtime import call_path; print(call_path.__file__)"
    assert output_of(tmp_path, sys.executable, "-c", where, PYTHONPATH=path).startswith(site)
    table = output_of(tmp_path, sys.executable, "site/bin/allsum", "bench", "--ranks", "2", "-e", "1M", PYTHONPATH=path)
    assert "Wrong elements: 0" in table


@pytest.mark.parametrize(
    ("damage", "remedy"),
    [
        ("os.environ['CXX'] = 'no-such-compiler'", "Install the package g++"),
        ("real = sysconfig.get_path; sysconfig.get_path = lambda *a, **k: real(*a, **k) + '/no'", "python3-dev"),
    ],
    ids=["compiler", "headers"],
)
def test_a_build_says_what_is_missing(source, damage, remedy):
    code = f"import os, runpy, sys, sysconfig; {damage}; sys.argv[1:] = ['build_ext']; runpy.run_path('setup.py')"
    result = run(source, sys.executable, "-c", code)
    assert result.returncode
    assert remedy in result.stdout
