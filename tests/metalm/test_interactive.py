"""What a notebook's user sees and does: looking at things, changing them, interrupting, and fitting again."""

import logging
import re
import signal
import subprocess
import sys
import warnings

import lightning as L
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metalm
from lightning_modules.models.loading import quiet_transformers
from metalm import CausalLM, MetadataConfig, MetadataDataModule, MetalmError
from tests import tiny, tiny_tasks
from tests.batches import data_module
from tests.distributed.processes import launch
from tests.training import Gradients, trainer


class Interrupt(L.Callback):
    def on_validation_batch_start(self, *_):
        raise KeyboardInterrupt

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            raise KeyboardInterrupt


def test_a_data_module_shows_its_settings_as_text_without_reading_anything():
    data = MetadataDataModule("https://me:secret@example.org/<b>.jsonl", metadata=MetadataConfig(keys=["<i>"]))
    assert "train: https://example.org/<b>.jsonl\n  validation: 5% of train" in str(data) == repr(data)
    page = data._repr_html_()
    assert "&lt;b&gt;.jsonl" in page and "&lt;i&gt;" in page and "<b>" not in page and "secret" not in page


@pytest.mark.parametrize("task", tiny_tasks.TASKS)
def test_a_batch_shows_its_shapes_and_a_bar_for_each_row(task, tmp_path):
    batch = next(iter(tiny_tasks.build(**tiny_tasks.arguments(tmp_path, task))[1].train_dataloader()))
    page = batch._repr_html_()
    assert f"<td>input_ids</td><td>{list(batch.input_ids.shape)}</td>" in page
    assert sum(map(int, re.findall(r"flex:(\d+)", page))) == batch.info.positions


def test_a_changed_setting_shows_in_the_next_preview():
    data = data_module(tiny.records(), ["title"])
    data.preview()
    data.seq_len, data.metadata = 32, MetadataConfig(keys=["source"], prefix_end="<go>", special_tokens=["<go>"])
    assert data.preview().summary["shapes"] == "32"
    assert len(tiny.tokenizer()) in next(iter(data.train_dataloader())).input_ids


def test_a_changed_setting_is_checked_and_a_changed_source_is_read():
    data = data_module(tiny.records(5))
    assert data.preview().summary["documents"] == 5
    data.train, data.metadata = tiny.records(7), {"keys": ["title"]}
    assert data.preview().summary["documents"] == 7
    with pytest.raises(MetalmError, match=r"data\.rows is 'pakced'"):
        data.rows = "pakced"


def test_nested_settings_may_be_dicts():
    data = MetadataDataModule(metadata={"html_drop": [{"tags": ["b"]}]}, read={"delimiter": "tab"})
    assert data.metadata.html_drop == [metalm.TagRule(tags=["b"])] and data.read.delimiter == "\t"


def test_a_used_trainer_refuses_a_new_model_instead_of_not_training_it(gpt2):
    run, data = trainer(max_steps=2), data_module(tiny.records())
    run.fit(CausalLM(gpt2), data)
    with pytest.raises(MetalmError, match="Make a new Trainer"):
        run.fit(CausalLM(gpt2), data)


@pytest.mark.parametrize("saves", [True, False])
def test_a_fit_that_was_stopped_without_a_checkpoint_does_not_go_on_with_a_new_optimizer(gpt2, saves):
    run = trainer(max_steps=4, enable_checkpointing=saves, callbacks=Interrupt())
    module, data = CausalLM(gpt2), data_module(tiny.records())
    with pytest.raises(KeyboardInterrupt):
        run.fit(module, data)
    with pytest.raises(MetalmError, match="already taken 2 steps"):
        run.fit(module, data)


def test_a_comparison_can_be_interrupted_and_run_again(gpt2):
    module, data = CausalLM(gpt2), data_module(tiny.records(), ["title"], validation=tiny.records(5, seed=1))
    handler, whole = signal.getsignal(signal.SIGINT), metalm.compare(module, data).data
    with pytest.raises(KeyboardInterrupt):
        metalm.compare(module, data, trainer=trainer(callbacks=Interrupt()))
    assert signal.getsignal(signal.SIGINT) is handler
    assert metalm.compare(module, data).data == whole


def test_markers_added_in_a_second_fit_are_trained_under_lora(gpt2):
    module = CausalLM(gpt2, lora={"rank": 2})
    trainer(max_steps=1).fit(module, data_module(tiny.records()))
    marked = data_module(tiny.records(), ["title"], {"prefix_end": "<go>", "special_tokens": ["<go>"]})
    trainer(max_steps=1, callbacks=(seen := Gradients())).fit(module, marked)
    assert seen.steps[0]["transformer.wte.weight_new_rows"].any(dim=1).tolist() == [True]
    assert module.tokenizer("<go>").input_ids == [len(tiny.tokenizer())]


def test_forked_ranks_hand_back_their_adapters(gpt2, tmp_path):
    script = f"""
import metalm, torch
from tests import tiny
torch.ones(10**6).exp()  # Starts OpenMP's threads.
module = metalm.CausalLM({gpt2!r}, lora={{"rank": 2}})
data = metalm.MetadataDataModule(tiny.records(), tiny.records(4, seed=1), seq_len=32, metadata={{"keys": ["title"]}})
metalm.Trainer(accelerator="cpu", devices=2, strategy="ddp_notebook", max_steps=2).fit(module, data)
assert all([weight.any() for name, weight in module.named_parameters() if "lora_B" in name] or [False])
metalm.compare(module, data).save("report")
module.export("export")
"""
    launch(tmp_path, ["-c", script], environment={"OMP_NUM_THREADS": "2"}, timeout=120)
    assert (tmp_path / "export/model.safetensors").exists() and (tmp_path / "report/report.html").exists()


def test_validation_is_logged_at_the_step_that_it_follows(gpt2):
    run = trainer(max_steps=5, val_check_interval=2, log_every_n_steps=2, logger=True)
    run.fit(CausalLM(gpt2), data_module(tiny.records(40), validation_fraction=0.2))
    events = EventAccumulator(run.log_dir).Reload()
    assert [[event.step for event in events.Scalars(tag)] for tag in ("train/loss", "val/loss")] == [[2, 4, 5]] * 2


def test_a_models_download_keeps_its_progress_bar():
    from huggingface_hub.utils import are_progress_bars_disabled

    before = are_progress_bars_disabled()
    with quiet_transformers():
        assert are_progress_bars_disabled() == before


@pytest.mark.parametrize("task", tiny_tasks.TASKS)
def test_a_healthy_run_warns_of_nothing(task, tmp_path, caplog):
    settings = tiny_tasks.arguments(tmp_path, task, **{"target_len": 32} if task == "text_to_text" else {})
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.WARNING):
        module, data = tiny_tasks.build(**settings)
        for _ in range(2):
            metalm.Trainer(accelerator="cpu", max_steps=2).fit(module, data)
        metalm.predict(module, data)
        module.export("export")
    assert [str(warning.message) for warning in caught] + caplog.messages == []


def test_a_new_head_is_no_warning_and_a_missing_layer_is(tmp_path, caplog, capfd):
    folder = tiny_tasks.save_model(tmp_path, "masked_lm", "bert")
    capfd.readouterr()
    with warnings.catch_warnings(action="error"), caplog.at_level(logging.INFO):
        metalm.SequenceClassifier(folder)
    assert "The head is new" in caplog.text and "LOAD REPORT" not in caplog.text + capfd.readouterr().err
    with pytest.warns(UserWarning, match=r"lacks bert\.encoder\.layer\.1\."):
        metalm.MaskedLM(folder, config={"num_hidden_layers": 2})


def test_the_public_names_load_nothing_heavy_until_one_is_used():
    code = "import metalm, sys; assert 'CausalLM' in dir(metalm) and 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
