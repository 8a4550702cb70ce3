"""The objective that the architecture page adds in one file has all that a built-in one has."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import yaml

import metalm
from datamodules.batches import Kind
from metalm import MetalmError
from metalm.cli.main import main
from tests import tiny
from tests.batches import epoch_chunks

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


@pytest.fixture
def reversing(tmp_path, monkeypatch):
    (tmp_path / "reversing.py").write_text(re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())[0])
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("reversing").ReversingDataModule
    del sys.modules["reversing"]


def settings(**changes):
    return {"tokenizer": tiny.tokenizer(), "seq_len": 64, "metadata": {"keys": ["url"]}} | changes


def test_it_reverses_the_text_and_leaves_the_prefix(reversing):
    plain = epoch_chunks(metalm.MetadataDataModule(tiny.records(), **settings()))
    turned = epoch_chunks(reversing(tiny.records(), reversed_share=1.0, **settings()))
    assert [chunk.of(Kind.TEXT) for chunk in turned] == [chunk.of(Kind.TEXT)[::-1] for chunk in plain]
    assert [chunk.of(Kind.PREFIX) for chunk in turned] == [chunk.of(Kind.PREFIX) for chunk in plain]


def test_its_own_setting_is_recorded_and_must_not_change_on_resuming(reversing):
    data = reversing(tiny.records(), reversed_share=0.25, **settings())
    assert data.hparams["reversed_share"] == 0.25
    next(iter(data.train_dataloader()))
    other = reversing(tiny.records(), **settings())
    other.load_state_dict(data.state_dict())
    with pytest.raises(MetalmError, match=r"data\.reversed_share was 0\.25 and is 0\.5"):
        other.train_dataloader()


def test_the_command_line_takes_its_setting_and_the_shared_ones(reversing, capsys):
    flags = ["--data=reversing.ReversingDataModule", "--data.reversed_share=0.25", "--data.seq_len=32"]
    with pytest.raises(SystemExit):
        main(["fit", *flags, "--print_config"])
    arguments = yaml.safe_load(capsys.readouterr().out)["data"]["init_args"]
    assert (arguments["reversed_share"], arguments["seq_len"]) == (0.25, 32)
