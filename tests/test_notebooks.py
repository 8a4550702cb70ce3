import json
import os
import re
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
def test_the_metadata_playground_ends_with_a_verdict_and_can_fit_again(run, gpt2, tmp_path):
    again = "metalm.Trainer(max_steps=2).fit(model, data); print('fitted again')"
    printed = run("metadata_playground", again, MODEL=gpt2, STEPS=3, STUDY_STEPS=2, SEEDS=[0, 1])
    assert all(
        text in printed
        for text in ("scored text", "TokenBatch", "What does this model use?", "asyncio: ", "fitted again")
    )
    report = json.loads((tmp_path / "runs/playground-study/report.json").read_text())
    assert (list(report["arms"]), report["seeds"]) == (["absent", "real", "shuffled"], [0, 1])
    assert report["answer"].startswith("Compared with absent") and report["answer"] in printed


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
    expected = ("should fit", "Exact match", "held-out examples", "Prediction: ", "7 March 1985  ->  ", "export holds")
    assert all(text in printed for text in expected)
    before, after = map(float, re.search(r"^Loss +(\S+) +(\S+)$", printed, re.MULTILINE).groups())
    assert after < before


@pytest.fixture(scope="module")
def t5_session(tmp_path_factory):
    """One kernel, in which a user changes settings and runs cells again. A call gives what they print, and errors."""
    folder = tmp_path_factory.mktemp("t5_session")
    model = tiny_tasks.save_model(folder / "t5", "text_to_text")
    rows = [f"{row['text']}\t{row['target']}\n" for row in tiny_tasks.examples(600)]
    (folder / "long.tsv").write_text("".join(rows))
    (folder / "short.tsv").write_text("".join(rows[:60]))
    (folder / "one.tsv").write_text(rows[0])
    (folder / "header.tsv").write_text("".join(["Question\tAnswer\n", *rows[:60]]))
    (folder / "excel.tsv").write_text("".join([*rows[:60], "un café\tone coffee\n"]), encoding="cp1252")
    (folder / "data.tsv").write_text("".join([*rows[:60], "a line without a tab\n"]))
    cells = {cell.id: cell.source for cell in nbformat.read(FOLDER / "t5_on_your_tsv.ipynb", 4).cells}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
    client = NotebookClient(notebook, timeout=300, allow_errors=True, resources={"metadata": {"path": folder}})
    client.km = client.create_kernel_manager()

    def execute(settings, *last_cells):
        opening = [cells["settings"], f"MODEL = {model!r}", settings, cells["folder"], cells["messages"]]
        cell = nbformat.v4.new_code_cell("\n".join([*opening, cells["data"], *(cells[name] for name in last_cells)]))
        outputs = client.execute_cell(cell, 0).outputs
        printed = "".join(output.get("text", "") for output in outputs)
        return printed, "\n".join(line for output in outputs for line in output.get("traceback", ()))

    with client.setup_kernel():
        yield execute


@pytest.mark.notebook
def test_the_t5_notebook_picks_its_steps_from_the_file(t5_session):
    printed, _ = t5_session('TSV = "long.tsv"; BATCH_SIZE = 1; DATA_SETTINGS["rows"] = "longest"', "steps")
    steps = int(re.search(r"The run has ([\d,]+) steps, which is 3.0 epochs", printed)[1].replace(",", ""))
    assert steps == pytest.approx(3 * 0.9 * 600, rel=0.05)  # About a tenth of the examples are held out.
    assert "The run has 100 steps" in t5_session('TSV = "short.tsv"', "steps")[0]


@pytest.mark.notebook
@pytest.mark.parametrize(
    ("mistake", "advice", "remedy"),
    [
        ('TSV = "missing.tsv"', "missing.tsv: no such file", 'TSV = "short.tsv"'),
        ('TSV = "one.tsv"', "Set TSV to a file with", 'TSV = "short.tsv"'),
        ('TSV = "header.tsv"', "name its columns in COLUMNS", 'COLUMNS = ("Question", "Answer")'),
        ('TSV = "header.tsv"; COLUMNS = ("In", "Out")', "two of those in COLUMNS", 'COLUMNS = ("Question", "Answer")'),
        ('TSV = "header.tsv"; COLUMNS = "Question"', "Name two columns", 'COLUMNS = ("Question", "Answer")'),
        ('TSV = "excel.tsv"', 'READ["encoding"] = "cp1252"', 'READ["encoding"] = "cp1252"'),
        ('TSV = "data.tsv"', "data.tsv, line 61", 'DATA_SETTINGS["on_bad_record"] = "skip"'),
        ('TSV = "data.tsv"', 'set DATA_SETTINGS["on_bad_record"] = "skip".', 'TSV = "short.tsv"'),
    ],
)
def test_the_t5_notebook_words_a_mistake_in_its_own_settings(t5_session, mistake, advice, remedy):
    _, error = t5_session(mistake)
    assert advice in error and "Traceback" not in error
    assert not re.search(r"\b(data|model|trainer)\.(?!tsv)\w", error)
    assert t5_session(f"{mistake}; {remedy}")[1] == ""


@pytest.mark.notebook
def test_the_t5_notebook_asks_for_a_new_run_name_after_a_change(t5_session):
    assert t5_session('TSV = "short.tsv"; STEPS = 1', "steps", "train")[1] == ""
    printed, error = t5_session('TSV = "short.tsv"; STEPS = 2', "steps", "train")
    assert "STEPS was 1 and is 2" in printed and not error
    _, error = t5_session('TSV = "short.tsv"; STEPS = 2; BATCH_SIZE = 4', "steps", "train")
    assert "BATCH_SIZE was 8 and is 4" in error and "a new RUN_NAME" in error


@pytest.mark.xla
def test_the_tpu_playground_shows_what_dynamic_shapes_cost(run, gpt2):
    printed = run("tpu_playground", TOKENIZER=gpt2, STEPS=4, DYNAMIC_BATCHES=4)
    fixed, dynamic = (int(printed.partition(f"{name} shapes: ")[2].split()[0]) for name in ("fixed", "dynamic"))
    assert fixed < 4 <= dynamic
