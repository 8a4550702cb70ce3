"""Mistakes end a command with one message that is safe to print."""

import errno
import logging
import os
from pathlib import Path

import pytest

import metalm
from datamodules.errors import log
from datamodules.files import signed_name, whole_file
from metalm.cli.main import main
from metalm.experiments.tokenizer import train_tokenizer
from tests import tiny
from tests.faults import runs


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(arguments))
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("name", ["../up", "a/../../up", "/up", " ", "x" * 300, "é" * 128, "a\0b", "a\nb", "s3://b"])
def test_a_name_that_is_no_folder_in_the_root_is_refused(name):
    with pytest.raises(metalm.MetalmError, match=r"trainer\.run_name is"):
        runs.trainer(run_name=name)
    assert os.listdir() == []


def test_a_name_may_have_folders_and_dots():
    assert runs.trainer(run_name="sweep/lr..1e-3").log_dir == "runs/sweep/lr..1e-3"


def test_an_experiments_name_is_held_to_the_same(capsys):
    assert "name is '../up'" in refusal(capsys, "experiment", "--name=../up")


def test_a_root_of_an_unknown_kind_is_named():
    with pytest.raises(metalm.MetalmError, match="nowhere://runs: fsspec cannot open"):
        runs.trainer(default_root_dir="nowhere://runs")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"data:\n\ttrain: a\n", "in run.yaml, line 2"),
        ("data: {}".encode("utf-16"), "run.yaml: this is not UTF-8"),
        (b"", "run.yaml: it holds no settings"),
        (b"trainer:\n  max_steps: many\n", 'run.yaml: Parser key "trainer.max_steps"'),
        (b"trainer:\n  max_step: 1\n", "run.yaml: There is no setting"),
        (b"trainer:\n  seq_len: 64\n", "'seq_len' belongs to another section or class"),
    ],
)
def test_a_mistake_in_yaml_names_the_file(capsys, content, message):
    Path("run.yaml").write_bytes(content)
    assert message in refusal(capsys, "inspect", "--config", "run.yaml")


def test_a_mistake_in_a_flag_is_not_put_down_to_the_file(capsys):
    Path("run.yaml").write_text("trainer:\n  max_steps: 1\n")
    assert "run.yaml" not in refusal(capsys, "inspect", "--config", "run.yaml", "--trainer.max_steps=many")


def test_a_file_in_the_way_of_a_runs_folder_is_named():
    Path("runs").touch()
    with pytest.raises(metalm.MetalmError, match=r"Cannot use .*runs"):
        runs.fit()


def test_a_read_only_disk_is_named_in_any_command(capsys, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), "/mnt/cache")

    monkeypatch.setattr("metalm.cli.stores.list_entries", refuse)
    assert "Cannot use /mnt/cache: Read-only file system" in refusal(capsys, "cache")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_a_new_tokenizer_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("datamodules.files.signed_name", lambda: "ours")
    (tmp_path / ".new.ours.partial").mkdir()
    (tmp_path / ".new.ours.partial/tokenizer.json").symlink_to("/dev/full")
    with pytest.raises(metalm.MetalmError, match=r"Cannot write to .*new: No space left"):
        train_tokenizer(["the ferry"], 260, tmp_path / "new")
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_an_output_is_replaced_whole_or_not_at_all_and_old_partials_go():
    Path("kept.csv").write_text("old")
    Path("out.csv").symlink_to("kept.csv")
    machine, _, number = signed_name().split("-")
    Path(f".kept.csv.{machine}-{2**30}-{number}.partial").touch()  # No process has that id.
    with pytest.raises(KeyboardInterrupt), whole_file("out.csv") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert Path("out.csv").read_text() == "old"
    with whole_file("out.csv") as file:
        file.write(b"new")
    assert Path("kept.csv").read_text() == "new"
    assert sorted(os.listdir()) == ["kept.csv", "out.csv"]


def test_control_characters_are_shown_and_not_obeyed(caplog):
    key = "ti\x1b[2Jtle"
    records = [record | {key: "a"} for record in tiny.records(4)]
    preview = runs.documents(train=records, metadata=metalm.MetadataConfig(keys=[key])).preview()
    with caplog.at_level(logging.INFO):
        log.info("%s is 100%% odd", key)
    for text in (repr(preview), preview._repr_html_(), str(metalm.MetalmError(key)), caplog.messages[-1]):
        assert "\x1b" not in text
        assert r"ti\x1b[2Jtle" in text
