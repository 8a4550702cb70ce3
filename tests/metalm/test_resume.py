"""G8: a resumed run is the unbroken run."""

import logging
import signal
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metalm
from metalm import Checkpoints, MetalmError
from tests import tiny, tiny_tasks
from tests.faults import runs
from tests.faults.runs import STEPS, At, Crash, Diary, assert_same_weights, causal_lm, crash, documents, fit


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """Even where the tests run as a background job."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The module, its diary, and a folder with a checkpoint of every step."""
    root, diary = tmp_path_factory.mktemp("unbroken"), Diary()
    module = fit(diary, Checkpoints(every_n_steps=1, keep_last=STEPS), default_root_dir=root)
    assert [step for step, _ in diary.validations] == [6, 12, 14]
    return module, diary, root / "run"


def step_file(folder, step):
    return f"{folder}/checkpoints/step-{step:08d}.ckpt"


def crash_at(step, *callbacks, **settings):
    with pytest.raises(Crash):
        fit(At(step, crash), Checkpoints(every_n_steps=1), *callbacks, **settings)


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in Path(folder).rglob("*")}


def test_every_checkpoint_leads_to_the_same_batches_rates_validations_and_weights(unbroken):
    expected, expected_diary, folder = unbroken
    for step in range(1, STEPS):
        module = fit(diary := Diary(), ckpt_path=step_file(folder, step), run_name=None, seed=step, logger=False)
        assert diary.state_dict() == expected_diary.state_dict(), step
        assert_same_weights(module, expected)


def test_a_named_run_carries_on_with_workers_after_each_of_several_crashes(unbroken):
    data = partial(documents, num_workers=2)
    crash_at(4, data=data)
    crash_at(11, data=data, seed=1)
    assert_same_weights(fit(data=data, seed=2), unbroken[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"max_steps": -1, "max_epochs": 2},
        {"max_steps": 9, "val_check_interval": 4, "check_val_every_n_epoch": 1},
        {"max_steps": 9, "val_check_interval": 3},
        {"max_steps": 9, "val_check_interval": 12},  # Longer than an epoch.
        {"max_steps": 9, "limit_train_batches": 6, "num_sanity_val_steps": 1},
    ],
    ids=str,
)
def test_validation_points_and_epoch_limits_survive_resuming(settings, both_planners):
    expected = fit(expected_diary := Diary(), run_name="unbroken", **settings)
    for step in (3, 5, 7):
        crash_at(step, Diary(), seed=step - 3, **settings)
    assert_same_weights(fit(diary := Diary(), seed=1, **settings), expected)
    assert diary.state_dict() == expected_diary.state_dict()


@pytest.mark.parametrize("task", tiny_tasks.TASKS)
def test_each_other_task_resumes_bit_for_bit(tmp_path, task):
    arguments = tiny_tasks.arguments(tmp_path, task, batch_size=2)
    arguments["model"]["config"] = {"dropout_rate" if task == "text_to_text" else "hidden_dropout_prob": 0.2}
    arguments["data"]["metadata"] = metalm.MetadataConfig(keys=["source"], probability=0.7, cooldown=0.3)

    def run(seed, *callbacks, **settings):
        torch.manual_seed(seed)
        module, data = tiny_tasks.build(**arguments)
        trainer = runs.trainer(Checkpoints(every_n_steps=3), *callbacks, max_steps=12, logger=False, **settings)
        trainer.fit(module, data)
        assert trainer.current_epoch > 1
        return module

    expected = run(0, run_name="unbroken")
    with pytest.raises(Crash):
        run(0, At(5, crash))
    assert_same_weights(run(1, At(3, crash)), expected)
    assert_same_weights(type(expected).load_from_checkpoint(step_file("runs/run", 12)), expected)


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_the_stock_trainer_resumes_exactly_from_the_stock_callback(unbroken):
    def stock(seed, **fitting):
        torch.manual_seed(seed)
        saver = L.pytorch.callbacks.ModelCheckpoint(f"stock{seed}", "{step}", every_n_train_steps=4, save_top_k=-1)
        settings = {"max_steps": STEPS, "accumulate_grad_batches": 2, "enable_progress_bar": False}
        L.Trainer(accelerator="cpu", logger=False, callbacks=[saver], **settings).fit(
            module := causal_lm(), documents(), **fitting
        )
        return module

    stock(0)
    assert_same_weights(stock(1, ckpt_path="stock0/step=8.ckpt"), unbroken[0])


def test_resuming_at_step_100_000_makes_no_batch_that_it_does_not_train_on(unbroken, monkeypatch):
    from datamodules.batching import packing
    from datamodules.tasks.causal import CausalObjective

    checkpoint = runs.load(3, unbroken[2])
    checkpoint["global_step"] = 100_000
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.automatic_optimization.optim_progress"]
    progress["optimizer"]["step"]["total"] = {"ready": 100_000, "completed": 100_000}
    checkpoint["MetadataDataModule"]["position"] = [20_000, 2]
    torch.save(checkpoint, "late.ckpt")
    calls = []
    for owner, name in ((CausalObjective, "collate"), (packing, "plan_epoch")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, name=name, real=real: calls.append(name) or real(*a))
    fit(Diary(), ckpt_path="late.ckpt", max_steps=100_001, limit_val_batches=0)
    # One step of two batches, and for TensorBoard a batch to show and a prompt to continue. One epoch is planned, and
    # that prompt's row.
    assert (calls.count("collate"), calls.count("plan_epoch")) == (4, 2)


def test_the_same_global_batch_in_other_parts_keeps_the_data_order(unbroken):
    _, expected, folder = unbroken
    fit(
        diary := Diary(),
        ckpt_path=step_file(folder, 3),
        data=partial(documents, batch_size=4),
        accumulate_grad_batches=1,
    )
    assert [row for batch in diary.batches for row in batch] == [row for batch in expected.batches for row in batch]


def other_tokenizer():
    tokenizer = type(tiny.tokenizer())(tokenizer_object=tiny.tokenizer().backend_tokenizer, eos_token="<|endoftext|>")
    tokenizer.add_tokens(["salt marsh"])
    return documents(tokenizer=tokenizer)


def other_format():
    return documents(metadata=metalm.MetadataConfig(keys=["title"], probability=0.7, cooldown=0.3))


@pytest.mark.parametrize("step", [3, STEPS])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": partial(documents, train=tiny.records(23))}, "the training data's .* changed"),
        ({"data": other_tokenizer}, "tokenizer changed"),
        ({"data": other_format}, r"data.metadata.keys was .*source.* and is .*title"),
        ({"data": partial(documents, seed=1)}, "data.seed was 0 and is 1"),
        ({"accumulate_grad_batches": 1}, "accumulation was 4 and is 2"),
        ({"model": partial(causal_lm, learning_rate=0.5)}, "model.learning_rate was 0.01 and is 0.5"),
        ({"precision": "bf16-mixed"}, "trainer.precision was '32-true' and is 'bf16-mixed'"),
        ({"gradient_clip_val": 0.1}, "trainer.gradient_clip_val was None and is 0.1"),
        ({"max_steps": 2}, "trainer.max_steps is 2, and the checkpoint has reached"),
    ],
)
def test_a_change_is_refused_by_name_whether_or_not_the_run_has_finished(unbroken, step, change, message):
    Path("runs/run/checkpoints").mkdir(parents=True)
    Path(step_file("runs/run", step)).write_bytes(Path(step_file(unbroken[2], step)).read_bytes())
    with pytest.raises(MetalmError, match=message):
        fit(Diary(), **change)


def test_a_longer_run_follows_the_longer_schedule_from_its_first_step():
    model = partial(causal_lm, warmup_steps=0, learning_rate=0.8)
    fit(Diary(), model=model, max_steps=4)
    fit(diary := Diary(), model=model, max_steps=8)
    assert diary.rates == pytest.approx([0.8, 0.6, 0.4, 0.2, 0.4, 0.3, 0.2, 0.1])


def test_a_finished_run_says_so_gives_its_weights_and_is_untouched(caplog):
    expected = fit(expected_diary := Diary(), metalm.Export(), max_steps=7)
    before = files("runs")
    with caplog.at_level(logging.INFO):
        module = fit(diary := Diary(), metalm.Export(), max_steps=7, seed=1)
    assert "has already finished, at step 7" in caplog.text
    assert files("runs") == before
    assert_same_weights(module, expected)
    assert diary.state_dict() == expected_diary.state_dict()


def test_early_stopping_finishes_a_run_and_a_plain_stop_does_not(unbroken):
    def stopper():
        return L.pytorch.callbacks.EarlyStopping("val/loss", stopping_threshold=100)

    early = fit(stopper(), run_name="early")
    assert_same_weights(fit(stopper(), run_name="early", seed=1), early)
    fit(At(3, lambda trainer: setattr(trainer, "should_stop", True)))
    assert "step-00000003.ckpt" in runs.saved()
    assert_same_weights(fit(seed=1), unbroken[0])


def test_a_time_limit_finishes_a_run_until_it_is_raised(unbroken):
    for _ in range(2):
        fit(max_time={"microseconds": 1})
        assert runs.saved() == ["best.ckpt", "step-00000001.ckpt"]  # Lightning validates when it stops.
    assert_same_weights(fit(max_time={"hours": 1}, seed=1), unbroken[0])


def test_tensorboard_shows_one_curve_without_the_steps_that_were_lost(unbroken):
    def curve(folder):
        return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars("train/loss")]

    with pytest.raises(Crash):
        fit(At(4, crash), Checkpoints(every_n_steps=2, monitor=None))
    for path in Path("runs/run").glob("events.*"):
        path.rename(path.with_name("events.out.tfevents.0"))  # They are read by name, which has whole seconds.
    fit(seed=1)
    assert [path.name for path in Path("runs").iterdir()] == ["run"]
    assert curve("runs/run") == curve(unbroken[2])


@pytest.mark.parametrize("logger", [True, False])
def test_each_unnamed_run_gets_a_new_folder(logger):
    for _ in range(2):
        fit(run_name=None, max_steps=2, logger=logger)
    assert runs.saved("runs/version_0") == runs.saved("runs/version_1") == ["best.ckpt", "step-00000002.ckpt"]


def test_a_run_begun_from_a_checkpoint_carries_on_under_the_same_command_only(unbroken):
    expected, _, folder = unbroken
    crash_at(5, Diary(), ckpt_path=step_file(folder, 2))
    with pytest.raises(MetalmError, match="has checkpoints of its own"):
        fit(ckpt_path=step_file(folder, 3))
    assert_same_weights(fit(Diary(), At(4, crash), ckpt_path=step_file(folder, 2)), expected)


@pytest.mark.parametrize("run_name", ["run", None])
def test_an_interrupted_cell_can_call_fit_again_on_the_same_objects(unbroken, run_name):
    torch.manual_seed(0)
    module, data, trainer = causal_lm(), documents(), runs.trainer(At(4, runs.interrupt), run_name=run_name)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(module, data)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    trainer.validate(module, data, verbose=False)
    trainer.fit(module, data)
    assert_same_weights(module, unbroken[0])


def test_a_second_ctrl_c_stops_without_saving():
    with pytest.raises(KeyboardInterrupt):
        fit(At(2, runs.interrupt), At(2, runs.interrupt))
    assert not Path("runs/run/checkpoints").exists()


def test_a_signal_cuts_validation_short_and_the_resumed_run_makes_it_up(unbroken):
    class StopInValidation(L.Callback):
        def on_validation_batch_start(self, trainer, *_):
            runs.terminate(trainer)

    with pytest.raises(SystemExit) as exit:
        fit(diary := Diary(), StopInValidation())
    assert (exit.value.code, diary.validations) == (143, [])
    assert_same_weights(fit(diary := Diary(), seed=1), unbroken[0])
    assert diary.state_dict() == unbroken[1].state_dict()


def test_a_run_on_an_fsspec_url_resumes(unbroken, tmp_path):
    root = f"memory://{tmp_path.name}"
    crash_at(9, default_root_dir=root)
    assert_same_weights(fit(At(8, crash), default_root_dir=root, seed=1), unbroken[0])
    assert_same_weights(metalm.CausalLM.load_from_checkpoint(step_file(f"{root}/run", STEPS)), unbroken[0])
