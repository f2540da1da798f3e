"""Runs the code in the README, the docs and the notebooks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
STRICT = "import warnings, jdp; warnings.simplefilter('error', jdp.PrivacyWarning)"


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def blocks_kept(page):
    """Whether today's page still holds every line of a released page's code, in order."""
    now = next(p for p in PAGES if p.stem.lower() == page.stem)
    lines = iter("\n".join(code_of(now)).splitlines())
    return all(line in lines for line in page.read_text("utf-8").splitlines())


# Released programs that today's pages repeat line for line need not run twice.
RELEASED = [page for page in sorted(ROOT.glob("tests/data/docs-*/*")) if not blocks_kept(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(code_of, PAGES), *RELEASED], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join([STRICT, *(code_of(page) or [page.read_text("utf-8")])]), "utf-8")
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "8", "PYTHONPATH": str(ROOT)}
    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("colab/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(STRICT))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
