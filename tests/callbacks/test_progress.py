import pytest

from callbacks import progress
from callbacks.progress import Progress
from metalm import CausalLM
from tests import tiny
from tests.batches import data_module
from tests.training import trainer


@pytest.mark.parametrize(
    "limits",
    [
        {"max_steps": 3, "accumulate_grad_batches": 2},
        {"val_check_interval": 1000},
        {"val_check_interval": "00:01:00:00"},
        {"check_val_every_n_epoch": 2},
    ],
)
def test_a_run_that_ends_between_validations_still_has_final_figures(gpt2, limits, capsys):
    module, data = CausalLM(gpt2), data_module(tiny.records(40), validation_fraction=0.2)
    run = trainer(enable_progress_bar=True, **limits)
    run.fit(module, data)
    final = float(run.callback_metrics["val/loss"])
    assert "val_loss=" in capsys.readouterr().out
    assert final == pytest.approx(trainer().validate(module, data, verbose=False)[0]["val/loss"])


@pytest.mark.parametrize("kind", [Progress, progress.ProgressLines])
def test_the_bar_of_a_resumed_run_ends_at_its_last_batch(gpt2, capsys, kind):
    for steps in (2, 3):
        run = trainer(
            max_steps=steps,
            accumulate_grad_batches=2,
            run_name="a",
            callbacks=[kind()],
            enable_checkpointing=True,
            enable_progress_bar=True,
        )
        run.fit(CausalLM(gpt2), data_module(tiny.records(40)))
        assert f"| {2 * steps}/{2 * steps} [" in capsys.readouterr().out


def test_the_bar_of_a_last_short_epoch_is_as_long_as_that_epoch(gpt2, capsys):
    data = data_module(tiny.records(), rows="max_length")
    trainer(max_steps=len(data.train_dataloader()) + 3, enable_progress_bar=True).fit(CausalLM(gpt2), data)
    assert "| 3/3 [" in capsys.readouterr().out


@pytest.mark.parametrize(("seconds", "lines"), [(60, 1), (0, 6)])
def test_a_log_gets_a_line_now_and_then_and_no_bars(gpt2, capsys, monkeypatch, seconds, lines):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", seconds)
    data = data_module(tiny.records(40), validation_fraction=0.2)
    trainer(max_steps=5, enable_progress_bar=True).fit(CausalLM(gpt2), data)
    printed = capsys.readouterr().out
    assert printed.count("Epoch 0") == lines
    assert "\r" not in printed
    assert ("Validation: 1 batches" in printed) == (seconds == 0)


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert type(trainer(enable_progress_bar=True).progress_bar_callback) is Progress
