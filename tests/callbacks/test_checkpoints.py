import io
import logging
import os
import shutil
import warnings
import zipfile
from functools import partial
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
from fsspec.spec import AbstractBufferedFile

import metalm
from callbacks.checkpointing import checkpoints
from callbacks.checkpointing.folder import CheckpointFolder
from callbacks.checkpointing.writers import AtomicCheckpointIO
from lightning_modules.saving import archive
from metalm import Checkpoints, MetalmError
from tests import tiny
from tests.faults import runs
from tests.faults.runs import At, Crash, assert_same_weights, crash, documents, fit, load, saved


def names(*steps):
    return [f"step-{step:08d}.ckpt" for step in steps]


def test_the_last_few_by_steps_and_the_end_are_kept_and_other_files_are_left():
    Path("runs/run/checkpoints").mkdir(parents=True)
    Path("runs/run/checkpoints/mine.ckpt").touch()
    fit(Checkpoints(every_n_steps=2, keep_last=3, monitor=None), max_steps=9)
    assert saved() == ["mine.ckpt", *names(6, 8, 9)]


def test_minutes_count_from_the_last_save_and_wait_for_the_step(monkeypatch):
    class Clock(L.Callback):
        seconds = 0

        def on_train_batch_start(self, *_):
            self.seconds += 25  # So a step takes 50, and two minutes are up within every third.

        def monotonic(self):
            return self.seconds

    monkeypatch.setattr(checkpoints, "time", clock := Clock())
    fit(clock, Checkpoints(every_n_minutes=2, keep_last=9, monitor=None), max_steps=7)
    assert saved() == names(3, 6, 7)


class Scores(L.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("score", [5.0, 2.0, float("nan"), 7.0, 3.0][trainer.global_step - 1])


@pytest.mark.parametrize(("mode", "step", "links"), [("min", 2, True), ("max", 4, False)])
def test_the_best_outlives_the_last_few_and_a_resume(monkeypatch, mode, step, links):
    def no_links(*_):
        raise PermissionError  # As on a mounted cloud drive.

    if not links:
        monkeypatch.setattr(os, "link", no_links)
    saver = partial(Checkpoints, every_n_steps=1, keep_last=1, monitor="score", mode=mode)
    with pytest.raises(Crash):
        fit(saver(), Scores(), At(5, crash), max_steps=5, val_check_interval=2)
    trainer = runs.trainer(saver(), Scores(), max_steps=5, val_check_interval=2)
    trainer.fit(module := runs.causal_lm(), documents())
    assert saved() == ["best.ckpt", *names(5)]
    assert load("best.ckpt")["global_step"] == step
    trainer.validate(module, documents(), ckpt_path="best", verbose=False)
    assert_same_weights(module, load("best.ckpt")["state_dict"])


def test_a_misspelt_monitor_gets_a_suggestion():
    with pytest.raises(MetalmError, match="Did you mean 'val/perplexity'"):
        fit(Checkpoints(monitor="val_perplexity"), val_check_interval=2)


@pytest.mark.parametrize("setting", [{"keep_last": 0}, {"every_n_steps": 0}, {"every_n_minutes": -1}, {"mode": "low"}])
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(MetalmError, match=f"Checkpoints.{next(iter(setting))} is"):
        Checkpoints(**setting)


def test_nothing_is_written_when_checkpointing_is_off():
    fit(enable_checkpointing=False, logger=False, max_steps=2)
    assert not Path("runs").exists()


def test_a_new_run_never_shares_a_folder_with_later_checkpoints():
    def stock():
        settings = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "max_steps": 2}
        L.Trainer(callbacks=[Checkpoints()], **settings).fit(runs.causal_lm(), documents())

    stock()
    with pytest.raises(MetalmError, match=r"step-00000002\.ckpt is ahead of this run"):
        stock()


def test_a_checkpoint_holds_tied_weights_once_and_rebuilds_without_its_source(tmp_path):
    source = tiny.save_causal_lm(tmp_path / "source", n_embd=64, n_layer=0, n_positions=64)
    data = partial(documents, tokenizer=source, metadata=None)
    module = fit(model=partial(metalm.CausalLM, source), data=data, max_steps=1)
    shutil.rmtree(source)
    path = f"runs/run/checkpoints/{names(1)[0]}"
    with zipfile.ZipFile(path) as file:
        sizes = [entry.file_size for entry in file.infolist()]
    assert sizes.count(len(tiny.tokenizer()) * 64 * 4) == 3  # The embedding and AdamW's two moments, and no head.
    assert load(1)["metalm"]["format_version"] == 3
    rebuilt = metalm.CausalLM.load_from_checkpoint(path)
    assert_same_weights(rebuilt, module)
    assert rebuilt.default_tokenizer()("the café 🌊") == tiny.tokenizer()("the café 🌊")


@pytest.mark.parametrize("place", ["a [b] é/state.ckpt", "memory://archive/state.ckpt"])
def test_torch_reads_back_every_kind_of_tensor(place):
    grid = torch.arange(12.0).view(3, 4)
    tensors = [grid, grid.T, grid[1:, ::2], grid[0, :1].expand(3), grid.bfloat16(), grid > 4, torch.tensor(7)]
    tensors += [torch.empty(0, 3), torch.nn.Parameter(grid + 1), grid[::4, 1]]
    AtomicCheckpointIO().save_checkpoint({"tensors": tensors, "plain": (1, "a", None)}, place)
    loaded = AtomicCheckpointIO().load_checkpoint(place)
    torch.testing.assert_close(loaded["tensors"], tensors, rtol=0, atol=0)
    assert loaded["plain"] == (1, "a", None)
    if "://" not in place:
        mapped = torch.load(place, weights_only=True, mmap=True)["tensors"]
        assert [tensor.data_ptr() % 64 for tensor in mapped if tensor.numel()] == [0] * 9


def test_an_upload_that_cannot_seek_gets_a_whole_file():
    class Upload(AbstractBufferedFile):
        sent = b""

        def _upload_chunk(self, final=False):
            self.sent += self.buffer.getvalue()

    with Upload(fsspec.filesystem("memory"), "state.ckpt", "wb", block_size=100) as upload:
        archive.write_archive({"weight": torch.arange(500)}, upload)
    assert archive.archive_damage(io.BytesIO(upload.sent), read_all=True) is None
    assert torch.load(io.BytesIO(upload.sent), weights_only=True)["weight"].tolist() == list(range(500))


def test_slices_of_a_large_tensor_add_up_to_it(monkeypatch):
    monkeypatch.setattr(archive, "_PIECE_BYTES", 64)
    tensor = torch.arange(44.0).view(11, 4)
    assert [part.tolist() for part in archive._slices(tensor)] == [part.tolist() for part in tensor.split(4)]


def test_a_file_that_would_run_code_or_is_too_new_is_refused():
    torch.save({"metalm": Path("x")}, "object.ckpt")
    with pytest.raises(MetalmError, match=r"holds a pathlib\..*PosixPath"):
        fit(ckpt_path="object.ckpt")
    torch.save({"metalm": {"format_version": 99}}, "new.ckpt")
    with pytest.raises(MetalmError, match=r"format version 99\. Upgrade"):
        metalm.CausalLM.load_from_checkpoint("new.ckpt")


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def zero_the_middle(path):
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size * ("data/" in entry.filename))
    with path.open("r+b") as file:
        file.seek(largest.header_offset + 1000)
        file.write(bytes(1000))


@pytest.mark.parametrize("damage", [cut_short, zero_the_middle, partial(os.truncate, length=0)])
def test_the_previous_checkpoint_takes_over_from_a_damaged_one(damage, caplog):
    expected = fit(Checkpoints(every_n_steps=2, monitor=None), max_steps=4)
    damage(Path("runs/run/checkpoints", names(4)[0]))
    with caplog.at_level(logging.WARNING):
        module = fit(At(2, crash), max_steps=4, seed=1)
    assert "step-00000004.ckpt is damaged" in caplog.text
    assert saved() == ["best.ckpt", *names(2, 4), "step-00000004.ckpt.damaged"]
    assert_same_weights(module, expected)


def test_a_truncated_ckpt_path_is_refused():
    fit(data=partial(documents, metadata=None), max_steps=1)
    cut_short(path := Path("runs/run/checkpoints", names(1)[0]))
    with pytest.raises(MetalmError, match="is cut short"):
        fit(ckpt_path=path, run_name=None)


@pytest.mark.parametrize("pattern", ["*/*.bin", "*/manifest.json"])
def test_a_truncated_store_is_built_again_and_the_run_carries_on(pattern):
    data = partial(documents, cache_dir="cache")
    expected = fit(Checkpoints(every_n_steps=2), data=data, max_steps=3)
    Path("runs/run/checkpoints", names(3)[0]).unlink()
    whole = {path: path.read_bytes() for path in Path("cache").glob("*/*.bin")}
    for path in Path("cache").glob(pattern):
        cut_short(path)
    assert_same_weights(fit(data=data, max_steps=3, seed=1), expected)
    assert whole and whole == {path: path.read_bytes() for path in whole}


@pytest.mark.parametrize("log_every", [1, 1000])
def test_a_loss_that_is_not_finite_names_its_step_and_replaces_nothing(log_every):
    class Poison(L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 3:
                module.model.transformer.ln_f.bias.data[0] = float("inf")

    with pytest.raises(MetalmError, match="not finite at step 4,"):
        fit(Poison(), Checkpoints(every_n_steps=3, keep_last=1), log_every_n_steps=log_every)
    assert saved() == names(3)
    assert all(weight.isfinite().all() for weight in load(3)["state_dict"].values())


def test_saving_resuming_and_finishing_warn_of_nothing(caplog):
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.WARNING):
        warnings.simplefilter("default")
        fit(At(2, lambda trainer: setattr(trainer, "should_stop", True)), max_steps=7)
        fit(max_steps=7)
        fit(max_steps=7)
    assert [str(warning.message) for warning in caught] + caplog.messages == []


@pytest.mark.parametrize(("root", "emptied"), [("drive/MyDrive/run", [1]), ("runs/run", [])])
def test_on_drive_a_file_is_emptied_before_it_goes_to_the_trash_unless_it_is_in_use(
    tmp_path, monkeypatch, root, emptied
):
    folder = CheckpointFolder(str(tmp_path / root))
    Path(folder.url).mkdir(parents=True)
    for step in (1, 2, 3, 4):
        torch.save(torch.ones(4096), folder.at(step))
    os.link(folder.at(2), folder.best)
    mapped = torch.load(folder.at(3), mmap=True)
    monkeypatch.setattr(os, "remove", lambda path: os.rename(path, tmp_path / Path(path).name))
    folder.keep_last(1)
    assert folder.steps() == [4]
    assert [file.name for file in tmp_path.glob("*.ckpt") if not file.stat().st_size] == names(*emptied)
    assert mapped.sum() == torch.load(folder.best).sum() == 4096
