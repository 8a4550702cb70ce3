import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests import tiny_chat, tiny_tasks

FOLDER = Path(__file__).parents[1] / "notebooks"
# TensorBoard lists its servers in TMPDIR, which is the test's own.
STOP_TENSORBOARD = """
import os, signal
from tensorboard import manager
(server,) = manager.get_all()
os.kill(server.pid, signal.SIGTERM)
"""


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_committed_without_outputs(path):
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in nbformat.read(path, 4).cells)


def run_install_cell(path, folder, source=""):
    """In a Python that has no packages, as far as the cell can see."""
    (cell,) = (cell for cell in nbformat.read(path, 4).cells if 'SOURCE = ""' in cell.source)
    code = cell.source.replace('SOURCE = ""', f"SOURCE = {source!r}")
    return subprocess.run([sys.executable, "-S", "-E", "-c", code], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_clone_is_not_taken_for_an_installed_package(path, tmp_path):
    """As in Colab, where the clone is /content/metalm, and the notebook runs in /content or in the clone."""
    (tmp_path / "metalm").symlink_to(FOLDER.parent)
    for folder in (tmp_path, tmp_path / "metalm"):
        assert "Set SOURCE" in run_install_cell(path, folder).stderr


@pytest.mark.notebook
def test_the_install_cell_installs_from_a_clone_beside_it(tmp_path, monkeypatch):
    (tmp_path / "metalm").symlink_to(FOLDER.parent)
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "packages"))
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    # An isolated build would inherit the two settings above. To pip, 0 here means no isolation.
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")
    ending = run_install_cell(FOLDER / "t5_on_your_tsv.ipynb", tmp_path, str(tmp_path / "metalm"))
    assert (tmp_path / "packages/metalm/configs/text_to_text.yaml").exists(), ending.stderr


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def execute(name, then="", **settings):
        notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
        (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
        cell.source += "".join(f"\n{setting} = {value!r}" for setting, value in settings.items())
        notebook.cells += [nbformat.v4.new_code_cell(code) for code in (then, STOP_TENSORBOARD)]
        client = NotebookClient(notebook, timeout=300, allow_errors=True, resources={"metadata": {"path": tmp_path}})
        client.execute()
        nbformat.write(notebook, tmp_path / "executed.ipynb")
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        assert not [f"{output.ename}: {output.evalue}" for output in outputs if output.output_type == "error"]
        printed = "".join(output.get("text", "") + output.get("data", {}).get("text/html", "") for output in outputs)
        errors = "".join(output.text for output in outputs if output.get("name") == "stderr")
        assert "warning" not in errors.lower() and "[transformers]" not in errors and "Warning" not in printed
        return printed

    return execute


@pytest.mark.notebook
def test_the_metadata_playground_runs_and_can_fit_again(run, gpt2):
    again = "metalm.Trainer(max_steps=2).fit(model, data); print('fitted again')"
    printed = run("metadata_playground", again, MODEL=gpt2, STEPS=3)
    assert all(
        text in printed
        for text in ("scored text", "TokenBatch", "What does this model use?", "asyncio: ", "fitted again")
    )


@pytest.mark.notebook
def test_the_chat_notebook_runs(run, tmp_path):
    printed = run("chat_with_metadata", MODEL=tiny_chat.save_model(tmp_path / "chat"), STEPS=3)
    assert all(text in printed for text in ("scored text", "What does this model use?", "asyncio: "))
    assert "source: numpy ||| <|im_start|>user" in printed


@pytest.mark.notebook
def test_the_chat_notebook_runs_without_metadata(run, tmp_path):
    printed = run("chat_with_metadata", MODEL=tiny_chat.save_model(tmp_path / "chat"), STEPS=3, KEYS=[])
    assert "no metadata to compare" in printed and "<|im_start|>user\nWhat does `run` do?" in printed
    assert "|||" not in printed


@pytest.mark.notebook
def test_the_t5_notebook_runs(run, tmp_path):
    model = tiny_tasks.save_model(tmp_path / "t5", "text_to_text")
    rows = "".join(f"{row['text']};{row['target']};café\r\n" for row in tiny_tasks.examples(80))
    (tmp_path / "sheet.csv").write_bytes(f"Question:;Answer;Note\r\n{rows}".encode("cp1252"))
    settings = {"TSV": "sheet.csv", "COLUMNS": ("Question:", "Answer"), "READ": {"encoding": "cp1252"}}
    printed = run("t5_on_your_tsv", MODEL=model, CANDIDATES=[model], STEPS=3, **settings)
    assert all(
        text in printed for text in ("should fit", "val/exact_match", "held-out examples", "  ->  ", "export holds")
    )


@pytest.mark.xla
def test_the_tpu_playground_shows_what_dynamic_shapes_cost(run, gpt2):
    printed = run("tpu_playground", TOKENIZER=gpt2, STEPS=4, DYNAMIC_BATCHES=4)
    fixed, dynamic = (int(printed.partition(f"{name} shapes: ")[2].split()[0]) for name in ("fixed", "dynamic"))
    assert fixed < 4 <= dynamic
