import ast
import inspect
import re
import shlex
import textwrap
import tomllib
from pathlib import Path

import lightning
import pytest

import metalm
from datamodules.metadata import formats
from metalm import MetalmError
from metalm.cli.main import main
from metalm.run_config import load_config
from tests import tiny, tiny_chat, tiny_tasks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target


def test_the_manual_lists_every_public_name_and_no_other():
    table = (ROOT / "docs/configuration.md").read_text().partition("| Names in `metalm` |")[2]
    listed = [name for cell in re.findall(r"^\| (.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)]
    assert sorted(listed) == metalm.__all__
    assert all(getattr(metalm, name) for name in listed)


def test_the_manual_lists_every_command_recipe_and_extra_and_no_other(capsys):
    def first_column(section):
        cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
        return sorted(name for cell in cells for name in re.findall(r"`(.+?)`", cell))

    commands, recipes, extras = map(first_column, (ROOT / "docs/commands.md").read_text().split("\n## "))
    main(["--help"])
    assert commands == sorted(re.findall(r"^  (\w+)  ", capsys.readouterr().out, re.MULTILINE))
    assert recipes == sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
    assert extras == sorted(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])


def test_the_configuration_example_parses(tmp_path):
    (tmp_path / "run.yaml").write_text(blocks(ROOT / "docs/configuration.md", "yaml")[0])
    assert load_config("run.yaml").data.init_args.metadata["keys"] == ["url", "title"]


def test_the_mixture_example_parses(tmp_path):
    (tmp_path / "run.yaml").write_text(blocks(ROOT / "docs/mixtures.md", "yaml")[0])
    config = load_config("run.yaml", ["--data.mixture.old.where.timestamp.min=2001"])
    assert config.data.init_args.mixture["old"]["where"]["timestamp"] == {"min": 2001, "max": 2015}
    assert config.trainer.max_tokens == 2e9


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs(page, gpt2, tmp_path, monkeypatch):
    """With tiny models in place of the Hub's, and small files for those that the pages name."""
    monkeypatch.setattr(formats, "_formats", dict(formats._formats))
    tiny.write_jsonl(tmp_path / "train.jsonl", tiny.records(200))
    for name in ("train.en", "train.de"):
        (tmp_path / name).write_text("the ferry\nleft Oban\n")
    code = "\n".join(blocks(page, "python")).replace("distilbert/distilgpt2", gpt2)
    code = code.replace("seq_len=256", "seq_len=64").replace("max_steps=100", "max_steps=2")
    if "t5-small" in code:
        code = code.replace("google-t5/t5-small", tiny_tasks.save_model(tmp_path / "t5", "text_to_text"))
    if page.stem in ("tpu", "mlu"):
        # These get as far as asking for their device.
        with pytest.raises(MetalmError, match=r"torch_xla|torch_mlu"):
            exec(code, {})
    else:
        exec(code, {"__name__": "page"})


def test_editors_see_the_public_names():
    tree = ast.parse(Path(metalm.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert modules == {name: getattr(metalm, name).__module__ for name in metalm.__all__}


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: metalm\.(\w+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert sorted(listed) == metalm.__all__


def example_of(name):
    found = re.search(r"^ *```python\n(.*?)^ *```", inspect.getdoc(getattr(metalm, name)), re.DOTALL | re.MULTILINE)
    return found and textwrap.dedent(found[1])


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("models")
    return {
        "distilbert/distilgpt2": gpt2,
        "FacebookAI/roberta-base": tiny_tasks.save_model(folder / "roberta", "masked_lm"),
        "google-bert/bert-base-cased": tiny_tasks.save_model(folder / "bert", "classification"),
        "google-t5/t5-small": tiny_tasks.save_t5_with_sentinels(folder / "t5"),
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_chat.save_model(folder / "chat"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in metalm.__all__ if example_of(name)])
def test_a_docstrings_example_runs(name, tiny_models, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_formats", dict(formats._formats))
    tiny.write_jsonl(tmp_path / "train.jsonl", [record | {"timestamp": "2021"} for record in tiny.records(200)])
    tiny.write_jsonl(tmp_path / "chats.jsonl", tiny_chat.conversations())
    examples = tiny_tasks.examples()
    (tmp_path / "pairs.tsv").write_text("".join(f"{each['text']}\t{each['target']}\n" for each in examples))
    (tmp_path / "reviews.csv").write_text(
        "text,label\n" + "".join(f"{each['text']},{each['label']}\n" for each in examples)
    )
    code = re.sub(r'(max_steps(=|": ))100', r"\g<1>2", example_of(name))
    for real, folder in tiny_models.items():
        code = code.replace(real, str(folder))
    exec(code, {"metalm": metalm, "lightning": lightning, "__name__": "example"})


@pytest.mark.slow
def test_the_tutorial_leads_to_a_verdict_and_a_model(tmp_path):
    """With shorter runs."""
    page = ROOT / "docs/tutorial.md"
    (tmp_path / "study.yaml").write_text(blocks(page, "yaml")[0].replace("max_steps: 80", "max_steps: 2"))
    for line in "".join(blocks(page, "sh")).replace("00000080", "00000002").splitlines():
        program, *arguments = shlex.split(line)
        if program == "python":
            exec(arguments[1], {})
        else:
            main(arguments)
    report = (tmp_path / "runs/sources/report.html").read_text()
    assert "nats" in report and "numpy" in report
    assert (tmp_path / "runs/sources/shuffled/seed-3").is_dir()
    assert (tmp_path / "exported/README.md").is_file()
