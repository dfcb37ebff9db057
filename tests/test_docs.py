"""The manual names the whole public interface, its links lead somewhere, and the README's example runs."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import allsum

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_reference_names_everything_public():
    modules = ["allsum", "allsum.collectives", "allsum.kernels", "allsum.validation", "allsum.models"]
    public = {name for module in modules for name in importlib.import_module(module).__all__}
    public |= {name for name in dir(allsum.Communicator) if not name.startswith("_")}
    assert public - set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text())) == set()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize("name", ["invariance", "experts"])
def test_a_pages_first_example_runs(name):
    exec(re.search(r"```python\n(.*?)```", (ROOT / f"docs/{name}.md").read_text(), re.DOTALL)[1], {})


def test_the_readme_example_runs(tmp_path):
    script = tmp_path / "example.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    command = [sys.executable, "-m", "allsum", "run", "-n", "4", str(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert sorted(result.stdout.splitlines()) == [f"rank {rank}: 10.0" for rank in range(4)]
