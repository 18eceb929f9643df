"""Every experiment runs at a tiny size, and every page's Python runs as written."""

import collections
import importlib
import json
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def python(*arguments, folder):
    environment = os.environ | {"MPLBACKEND": "agg"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("experiments/[a-z]*.py")))
def test_an_experiment_writes_its_numbers_and_settings(name, tmp_path):
    python("-m", f"experiments.{name}", "--tiny", "--seeds", "2", "--out", tmp_path, folder=ROOT)
    about = json.loads((tmp_path / name / "settings.json").read_text())
    assert about["settings"]["seeds"] == 2
    assert "jax" in about["versions"]
    assert list((tmp_path / name).glob("*.csv"))


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if code(page)], ids=lambda page: page.stem)
def test_a_pages_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(code(page))
    python("example.py", folder=tmp_path)


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def listed():
    """The names in the first column of each of the reference's tables, by the package that they are in."""
    names = collections.defaultdict(set)
    for heading, body in re.findall(
        r"^## (`.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE
    ):
        for cell in re.findall(r"^\| (`.*?) \|", body, re.MULTILINE):
            names[heading.strip("`")] |= set(re.findall(r"`([\w.]+)", cell))
    return names


@pytest.mark.parametrize(
    "package",
    [
        "jaxrl_tree",
        "tree",
        "dhp",
        "episodes",
        "context",
        "context.control",
        "stats",
        "sweep",
        "tasks",
        "baselines",
        "plot",
    ],
)
def test_the_reference_lists_every_export_and_nothing_that_is_gone(package):
    module = importlib.import_module(package if package == "jaxrl_tree" else f"jaxrl_tree.{package}")
    names = listed()[package]
    for name in names:
        operator.attrgetter(name)(module)
    with_sections = {name for name in module.__all__ if {name, f"{package}.{name}"} & listed().keys()}
    assert set(module.__all__) - with_sections <= {name.partition(".")[0] for name in names}


def test_the_controllers_guide_has_no_example_that_is_left_out():
    page = ROOT / "docs" / "control.md"
    assert "```py\n" not in page.read_text() and "pilot.step" in code(page)
