"""What a user sees of a run with the default settings."""

import logging
import re

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from callbacks import progress
from callbacks.schedule import plan_curve
from metalm import CausalLM, ChatDataModule, Checkpoints, Seq2SeqLM, TextToTextDataModule
from tests import tiny, tiny_chat, tiny_tasks
from tests.batches import data_module
from tests.training import trainer


def documents(validation=40, batch_size=2):
    return data_module(tiny.records(40), validation=tiny.records(validation, seed=5), batch_size=batch_size)


def watched(**options):
    return trainer(logger=True, **options)


def points(run, tag="val/loss"):
    return [(event.step, event.value) for event in EventAccumulator(run.log_dir).Reload().Scalars(tag)]


def texts(run, tag):
    events = EventAccumulator(run.log_dir).Reload().Tensors(f"{tag}/text_summary")
    return {event.step: event.tensor_proto.string_val[0].decode() for event in events}


def whole_loss(module, data):
    return trainer().validate(module, data, verbose=False)[0]["val/loss"]


class StopAt(L.Callback):
    def __init__(self, step, crash=False):
        self.step = step
        self.crash = crash

    def on_train_batch_end(self, run, *_):
        if run.global_step == self.step and self.crash:
            raise RuntimeError("crashed")
        run.should_stop = run.global_step == self.step


def test_the_curve_starts_before_training_and_ends_exactly_at_the_last_step(gpt2):
    module, data = CausalLM(gpt2, learning_rate=1e-2), documents(160, batch_size=16)
    run = watched(max_steps=30)
    run.fit(module, data)
    curve = points(run)
    assert [step for step, _ in curve] == list(range(0, 31, 3))
    assert curve[-1][1] == pytest.approx(whole_loss(module, data))
    *sampled, whole = (tokens for _, tokens in points(run, "val/tokens"))
    assert len(set(sampled)) == 1
    assert sampled[0] < whole / 4
    run.validate(module, data, verbose=False)
    assert points(run)[-1] == curve[-1]


def test_a_short_run_of_small_batches_has_fewer_points_of_sixteen_rows_each(gpt2):
    data = data_module(tiny.records(40), validation=tiny.records(40, seed=5), batch_size=2, rows="max_length")
    rows = {}

    class CountRows(L.Callback):
        def on_validation_batch_start(self, run, module, batch, *_, **__):
            rows[run.global_step] = rows.get(run.global_step, 0) + len(batch.info.examples)

    watched(max_steps=30, callbacks=CountRows()).fit(CausalLM(gpt2), data)
    assert list(rows) == [0, 15, 30]
    assert 16 <= rows[0] == rows[15] <= 17 < rows[30]


@pytest.mark.parametrize("steps", [30, 100, 1234, 100_000])
@pytest.mark.parametrize("batches", [1, 7, 150, 5000])
@pytest.mark.parametrize("generates", [False, True])
def test_validation_takes_about_a_tenth_of_a_run_unless_its_last_pass_alone_takes_more(steps, batches, generates):
    curve = plan_curve(steps, 1, batches, generates=generates, repeats_data=True)
    whole = batches * (10 if generates else 1)
    work = sum(whole if each.generates else each.share * batches for each in curve.values())
    assert len(curve) == 10
    assert work <= 0.12 * 3 * steps
    assert work + whole <= 0.15 * 3 * steps or whole > 0.03 * 3 * steps


@pytest.mark.slow
def test_only_a_whole_pass_chooses_the_best_checkpoint_and_a_resumed_run_has_the_same_curve(gpt2):
    def fit(name, *callbacks):
        L.seed_everything(0, verbose=False)
        saving = Checkpoints(every_n_steps=20)
        run = watched(max_steps=50, run_name=name, enable_checkpointing=True, callbacks=[saving, *callbacks])
        data = data_module(tiny.records(4), validation=tiny.records(32, seed=5), batch_size=16)
        run.fit(CausalLM(gpt2, learning_rate=0.03, schedule="constant"), data)
        return run, data

    run, data = fit("unbroken")
    tokens = dict(points(run, "val/tokens"))
    whole = {step: loss for step, loss in points(run) if tokens[step] == tokens[50]}
    assert 1 < len(whole) < len(tokens)
    best = torch.load("runs/unbroken/checkpoints/best.ckpt", weights_only=True)
    assert best["global_step"] == min(whole, key=whole.get) < 50
    loaded = CausalLM.load_from_checkpoint("runs/unbroken/checkpoints/best.ckpt")
    assert best["metalm_run"]["best"] == pytest.approx(whole_loss(loaded, data))

    with pytest.raises(RuntimeError, match="crashed"):
        fit("broken", StopAt(27, crash=True))
    assert points(fit("broken")[0]) == points(run)


def test_a_run_that_is_told_to_stop_at_a_point_of_the_curve_ends_with_a_whole_pass(gpt2):
    module, data = CausalLM(gpt2), documents(batch_size=16)
    run = watched(max_steps=30, callbacks=StopAt(3))
    run.fit(module, data)
    assert points(run)[-1] == (3, pytest.approx(whole_loss(module, data)))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"val_check_interval": 4}, [4, 6]),
        ({"check_val_every_n_epoch": 1}, [3, 6]),
        ({"callbacks": EarlyStopping("val/loss", patience=9)}, [3, 6]),
        ({"limit_val_batches": 3}, [6]),
    ],
)
def test_a_users_validation_settings_are_kept(gpt2, options, steps):
    run = watched(max_epochs=2, limit_train_batches=3, **options)
    run.fit(CausalLM(gpt2), documents(10))
    tokens = dict(points(run, "val/tokens"))
    assert list(tokens) == steps
    assert len(set(tokens.values())) == 1


def test_the_curve_and_the_samples_change_no_weight(tmp_path):
    folder = tiny.save_causal_lm(tmp_path / "model", resid_pdrop=0.3)
    weights = []
    for logger in (False, True):
        L.seed_everything(0, verbose=False)
        run = trainer(max_steps=24, logger=logger)
        run.fit(module := CausalLM(folder), documents(4, batch_size=16))
        weights.append([module.state_dict(), torch.get_rng_state()])
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    samples = texts(run, "sample")
    assert list(samples) == [0, 21, 24]
    assert len({text.splitlines()[0] for text in samples.values()}) == 1
    assert all("Sample: " in text for text in samples.values())


def test_a_chat_model_is_sampled_where_its_first_answer_begins(tmp_path):
    turns = [{"role": "user", "content": "salt marsh"}, {"role": "assistant", "content": "gulls circled"}]
    run = watched(max_steps=1)
    data = ChatDataModule(tiny_chat.conversations(4), validation=[{"messages": turns * 2}], seq_len=128)
    run.fit(CausalLM(tiny_chat.save_model(tmp_path / "chat")), data)
    assert re.search(r"salt marsh<\|im_end\|>\s+<\|im_start\|>assistant\s+Sample:", texts(run, "sample")[1])


def test_text_to_text_shows_predictions_beside_their_targets(tmp_path):
    pairs = [{"text": f"the ferry {word}", "label": word} for word in ("left", "salt", "dawn")]
    module = Seq2SeqLM(tiny_tasks.save_model(tmp_path / "t5", "text_to_text"))
    run = watched(max_steps=4)
    run.fit(
        module, TextToTextDataModule(tiny_tasks.examples(6, max_words=2), validation=pairs, target_len=4, seq_len=16)
    )
    module.eval()
    (shown,) = texts(run, "predictions").values()
    for pair in pairs:
        written = module.model.generate(**module.tokenizer(pair["text"], return_tensors="pt"))
        output = re.escape(module.tokenizer.decode(written[0], skip_special_tokens=True).strip())
        assert re.search(rf"Input: +{pair['text']}\n +Target: +{pair['label']}\n +Prediction: +{output} *(\n|$)", shown)
    assert [step for step, _ in points(run, "val/exact_match")] == [4]


def test_a_run_starts_by_saying_what_it_is_and_lightning_says_nothing(gpt2, caplog):
    module = CausalLM(gpt2)
    for steps in (1, 2):
        caplog.clear()
        data = data_module([{"text": "ferry"}] * 3, validation=[{"text": "salt"}], batch_size=8)
        with caplog.at_level(logging.INFO):
            options = {"limit_val_batches": 1, "precision": "bf16-mixed", "enable_checkpointing": True}
            trainer(max_steps=steps, run_name="news", **options).fit(module, data)
    train, validation = (len(tiny.tokenizer().encode(text)) for text in ("ferry", "salt"))
    assert caplog.messages[-1].splitlines() == [
        "Device: 1 x CPU, bf16-mixed",
        f"Model:  {gpt2}, {sum(weight.numel() for weight in module.parameters()):,} parameters",
        f"Data:   {3 * train} train tokens, {validation} validation tokens",
        "Length: 2 steps, 1 in an epoch",
        "Folder: runs/news",
        "Start:  step 1, from runs/news/checkpoints/step-00000001.ckpt",
    ]
    assert [message[:24] for message in caplog.messages[:-1]] == ["The run's length changed"]


def test_a_log_never_shows_a_negative_rate(gpt2, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    trainer(max_epochs=2, limit_train_batches=3, limit_val_batches=0, enable_progress_bar=True).fit(
        CausalLM(gpt2), documents(2)
    )
    rates = re.findall(r", *(\S+?)(?:it/s|s/it)", capsys.readouterr().out)
    assert len(rates) == 7
    assert all(float(rate) > 0 for rate in rates)
