"""Runs the code in the README, the docs and the notebooks."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from caching import shared_compilations  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
DEVICE_CHECK = ROOT / "colab/5_check_your_gpu_or_tpu.ipynb"
# `make test-torch` runs these.
NEED_PYTORCH = {
    ROOT / "colab/7_synthetic_text.ipynb",
    ROOT / "docs/torch.md",
    ROOT / "colab/6_fine_tune_a_hugging_face_model.ipynb",
}
TUTORIALS = sorted(set(ROOT.glob("colab/*.ipynb")) - {DEVICE_CHECK} - NEED_PYTORCH)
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


SCRIPTS = [page for page in PAGES if code_of(page) and page not in NEED_PYTORCH]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*SCRIPTS, *RELEASED], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join([STRICT, *(code_of(page) or [page.read_text("utf-8")])]), "utf-8")
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "8", "PYTHONPATH": str(ROOT)}
    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


KILL = """
import os, signal, jdp._training.loop as loop

def advance(self, batch, real=loop.Loop.advance):
    if self.count == 35:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(self, batch)

loop.Loop.advance = advance
"""


@pytest.mark.slow
def test_the_project_can_be_killed_and_run_again(tmp_path):
    blocks = code_of(ROOT / "docs/project.md")
    blocks = blocks[: next(i for i, block in enumerate(blocks) if "search=" in block)]

    def run(prelude=""):
        command = [sys.executable, "-c", "\n".join([STRICT, prelude, *blocks])]
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert run(KILL).returncode == -signal.SIGKILL
    resumed, again = run(), run()
    assert resumed.returncode == 0, resumed.stderr
    assert "Balanced accuracy" in resumed.stdout and again.stdout == resumed.stdout


@pytest.fixture
def run_notebook(tmp_path, monkeypatch):
    """Gives a notebook's outputs. `options` is typed into the field of that name."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def run(path, options=""):
        notebook = nbformat.read(path, as_version=4)
        for cell in notebook.cells:
            cell.source = cell.source.replace('OPTIONS = ""', f"OPTIONS = {options!r}")
        notebook.cells.insert(0, nbformat.v4.new_code_cell(STRICT))
        nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
        return [output for cell in notebook.cells for output in cell.get("outputs", ())]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.name)
def test_a_notebook_runs_and_plots(path, run_notebook):
    assert any("image/png" in output.get("data", ()) for output in run_notebook(path))


@pytest.mark.exhaustive
def test_the_notebook_for_devices_prints_its_table(run_notebook, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    options = "--cases scanned-layers --types bfloat16 --models convolutional --seconds 0"
    printed = "".join(output.get("text", "") for output in run_notebook(DEVICE_CHECK, options))
    assert "| CPU | This is a CPU" in printed
    assert "| Bound | scanned-layers | bfloat16 | holds | ordinary 0.9" in printed
    assert re.search(r"\| Time \| convolutional.* \| [\d.]+× .* ms a step", printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    plain = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {*plain, *(f"{anchor}-{n}" for anchor in plain for n in range(1, plain.count(anchor)))}
