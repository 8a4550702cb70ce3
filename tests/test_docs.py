import re
from pathlib import Path

import pytest

import metalm
from datamodules.metadata import formats
from metalm import MetalmError
from metalm.run_config.parser import load_config
from tests import tiny, tiny_tasks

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
    if page.stem in ("tpu", "devices"):
        # These get as far as asking for their device.
        with pytest.raises(MetalmError, match=r"torch_xla|torch_mlu"):
            exec(code, {})
    else:
        exec(code, {"__name__": "page"})
