"""The examples, and the code in the manual, run as written."""

import re
from pathlib import Path

import pytest

import gradloom as gl
from harness import run_python

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_it_shows(page, tmp_path):
    text = page.read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    printed = run_python("\n".join([f"import os; os.chdir({str(tmp_path)!r})", *blocks, "print('finished')"]))
    assert printed.endswith("finished\n")
    assert all(line in printed for line in re.findall(r"^(.*)\(\.\.\.\)$", text, re.MULTILINE))


def test_the_guide_names_every_function():
    guide = " ".join(page.read_text("utf-8") for page in PAGES)
    functions = [name for name in gl.__all__ if type(getattr(gl, name)).__name__ == "function"]
    assert [name for name in functions if not re.search(rf"\b{name}\b|{name.split('_')[0]}_\*", guide)] == []


def test_the_hand_written_training_loop_learns():
    printed = run_python((ROOT / "examples" / "own_training_loop.py").read_text("utf-8"))
    assert float(re.search(r"accuracy ([\d.]+)%, compiled 1 time", printed)[1]) > 90
