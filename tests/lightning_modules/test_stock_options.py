"""G10 for Lightning's own Trainer flags, callbacks and Tuner: each does what it says, or is refused with the reason."""

import inspect
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
import yaml
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import metalm
from metalm import CausalLM, Checkpoints, Export
from tests import tiny, tiny_tasks
from tests.conformance import references
from tests.lightning_modules.runs import Seen, changed, small_data, weights_of
from tests.training import Gradients, trainer

pytestmark = pytest.mark.slow
both_trainers = pytest.mark.parametrize("kind", [metalm.Trainer, L.Trainer], ids=["ours", "stock"])


def fit(gpt2, *callbacks, kind=metalm.Trainer, model=None, data=None, ckpt_path=None, **flags):
    """The Trainer, and what it saw."""
    seen = Seen()
    run = trainer(kind, callbacks=[*callbacks, seen], **{"num_sanity_val_steps": 0} | flags)
    run.fit(CausalLM(gpt2, **{"learning_rate": 1e-2} | (model or {})), small_data(**data or {}), ckpt_path=ckpt_path)
    return run, seen


def logged(run):
    return Path(run.logger.log_dir, "metrics.csv").read_text().splitlines()[0].split(",")


def exported(folder="export"):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return {f"model.{name}": weight for name, weight in model.named_parameters()}


TWO_SHORT_EPOCHS = {"max_epochs": 2, "limit_train_batches": 2}
# Flags, and what must be true of the Trainer and of what it saw.
FLAGS = [
    ({"fast_dev_run": 2}, lambda run, seen: (len(seen.batches), seen.validation_batches) == (2, 2)),
    (
        {"min_steps": 3, "min_epochs": 0, "max_steps": 5, "max_time": {"microseconds": 1}},
        lambda run, seen: run.global_step == 3,
    ),
    ({"min_epochs": 2, "limit_train_batches": 1}, lambda run, seen: run.current_epoch == 2),
    ({"max_steps": 4, "val_check_interval": 2, "limit_val_batches": 1}, lambda run, seen: seen.validations == [2, 4]),
    ({"check_val_every_n_epoch": 2, **TWO_SHORT_EPOCHS}, lambda run, seen: seen.validations == [4]),
    ({"num_sanity_val_steps": 1, "max_steps": 1}, lambda run, seen: seen.validations[0] == 0),
    ({"reload_dataloaders_every_n_epochs": 1, **TWO_SHORT_EPOCHS}, lambda run, seen: run.global_step == 4),
    ({"accumulate_grad_batches": 2, "max_steps": 2}, lambda run, seen: len(seen.batches) == 4),
    ({"profiler": "simple", "max_steps": 1}, lambda run, seen: "training_step" in run.profiler.summary()),
    ({"precision": "64-true", "max_steps": 1}, lambda run, seen: run.lightning_module.model.dtype == torch.float64),
]
# These leave the weights as they are without them.
HARMLESS_FLAGS = [
    {"barebones": True},
    {"deterministic": True, "benchmark": False, "detect_anomaly": True, "inference_mode": False},
    {"sync_batchnorm": True, "use_distributed_sampler": False, "enable_autolog_hparams": False},
    {"enable_model_summary": True, "enable_progress_bar": True, "log_every_n_steps": 1},
]


@pytest.mark.parametrize(("flags", "holds"), FLAGS, ids=[next(iter(flags)) for flags, _ in FLAGS])
def test_a_flag_takes_effect(gpt2, flags, holds):
    assert holds(*fit(gpt2, **flags))


@pytest.fixture(scope="module")
def plain_weights(gpt2):
    return fit(gpt2, max_steps=2)[1].weights[-1]


@pytest.mark.parametrize("flags", HARMLESS_FLAGS, ids=lambda flags: next(iter(flags)))
def test_a_flag_leaves_training_alone(gpt2, plain_weights, flags):
    try:
        run, _ = fit(gpt2, max_steps=2, **flags)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(weights_of(run.lightning_module), plain_weights)


def test_the_trainer_has_all_of_lightnings_flags():
    assert set(inspect.signature(L.Trainer).parameters) <= set(inspect.signature(metalm.Trainer).parameters)


def test_clipping_by_value_bounds_the_step(gpt2):
    settings = {"optimizer": torch.optim.SGD, "learning_rate": 1.0, "warmup_steps": 0}
    _, seen = fit(gpt2, model=settings, max_steps=1, gradient_clip_val=1e-3, gradient_clip_algorithm="value")
    steps = [(seen.weights[0][name] - start).abs().max() for name, start in weights_of(CausalLM(gpt2)).items()]
    assert max(steps).item() == pytest.approx(1e-3, rel=1e-3)


def test_limits_on_testing_and_predicting(tmp_path):
    module, data = tiny_tasks.build(**tiny_tasks.arguments(tmp_path, "classification", rows="longest"))
    tested = []
    counting = stock.LambdaCallback(on_test_batch_end=lambda *_: tested.append(1))
    run = trainer(limit_test_batches=1, limit_predict_batches=2, callbacks=counting)
    run.test(module, data, verbose=False)
    assert tested == [1]
    assert [len(outputs) for outputs in run.predict(module, data)] == [4, 4]


@both_trainers
def test_lr_find_leaves_the_weights_and_its_rate_is_used(gpt2, kind):
    module, data, seen = CausalLM(gpt2, schedule="constant", warmup_steps=0), small_data(), Seen()
    before = weights_of(module)
    run = trainer(kind, max_steps=3, callbacks=seen)
    finder = Tuner(run).lr_find(module, datamodule=data, num_training=16, min_lr=1e-5, max_lr=1e-1)
    assert finder.results["lr"][-1] > 100 * finder.results["lr"][0]
    assert not changed(before, module)
    run.fit(module, data)
    assert seen.rates == pytest.approx([finder.suggestion()] * 3)
    assert module.hparams.learning_rate == finder.suggestion()
    assert seen.batches == fit(gpt2, max_steps=3)[1].batches


def test_lr_find_outlasts_the_default_epoch_and_its_rate_is_logged(gpt2):
    module, data = CausalLM(gpt2), small_data(train=tiny.records(4))
    run = trainer(logger=None, run_name="found")
    finder = Tuner(run).lr_find(module, datamodule=data, num_training=16, max_lr=1e-2)
    assert len(finder.results["lr"]) == 16
    run.fit(module, data)
    assert run.current_epoch == 1
    assert yaml.safe_load(Path("runs/found/hparams.yaml").read_text())["learning_rate"] == finder.suggestion()


def test_the_learning_rate_finder_sets_the_peak_of_the_schedule(gpt2):
    finder = stock.LearningRateFinder(min_lr=1e-5, max_lr=1e-1, num_training_steps=16)
    _, seen = fit(gpt2, finder, model={"warmup_steps": 0}, max_steps=4)
    peak = finder.optimal_lr.suggestion()
    assert seen.rates == pytest.approx([peak, 0.75 * peak, 0.5 * peak, 0.25 * peak])


@both_trainers
def test_scale_batch_size_sets_the_datas_batch_size(gpt2, kind):
    module, data, seen = CausalLM(gpt2), small_data(train=tiny.records(100)), Seen()
    before = weights_of(module)
    run = trainer(kind, max_steps=2, callbacks=seen)
    found = Tuner(run).scale_batch_size(module, datamodule=data, init_val=2, max_trials=2, steps_per_trial=1)
    assert not changed(before, module)
    run.fit(module, data)
    assert found > 2
    assert seen.batches == fit(gpt2, data={"train": tiny.records(100), "batch_size": found}, max_steps=2)[1].batches


@both_trainers
def test_overfit_batches_repeats_its_batches(gpt2, kind):
    metadata = {"keys": ["source"], "probability": 0.5}
    _, seen = fit(gpt2, kind=kind, data={"metadata": metadata}, overfit_batches=2, max_epochs=3)
    assert seen.batches == seen.batches[:2] * 3
    assert seen.batches[0] != seen.batches[1]


def first_gradient(gpt2, *callbacks, batch_size, **flags):
    gradients = Gradients()
    fit(gpt2, gradients, *callbacks, data={"batch_size": batch_size}, limit_val_batches=0, **flags)
    return gradients.steps[0]


@both_trainers
def test_an_accumulation_scheduler_gives_the_gradient_of_one_batch(gpt2, kind):
    scheduler = stock.GradientAccumulationScheduler({0: 4})
    accumulated = first_gradient(gpt2, scheduler, kind=kind, batch_size=1, max_steps=1)
    torch.testing.assert_close(accumulated, first_gradient(gpt2, batch_size=4, max_steps=1))


def test_the_schedule_spans_the_steps_that_an_accumulation_scheduler_leaves(gpt2):
    scheduler = stock.GradientAccumulationScheduler({0: 1, 1: 2})
    _, seen = fit(gpt2, scheduler, model={"warmup_steps": 0}, **TWO_SHORT_EPOCHS)
    assert seen.rates == pytest.approx([1e-2, 2e-2 / 3, 1e-2 / 3])


@both_trainers
def test_a_step_that_limit_train_batches_cuts_short_is_the_mean_over_its_own_targets(gpt2, kind):
    class Reference(L.Callback):
        def on_train_batch_start(self, run, module, batch, batch_idx):
            plain = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
            (references.summed_loss(plain, "causal_lm", batch) / (batch.labels >= 0).sum()).backward()
            self.gradient = {name: weight.grad for name, weight in plain.named_parameters()}

    flags = {"accumulate_grad_batches": 4, "limit_train_batches": 1, "max_epochs": 1}
    found = first_gradient(gpt2, reference := Reference(), kind=kind, batch_size=2, **flags)
    torch.testing.assert_close(found, reference.gradient)


@both_trainers
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_a_moving_average_reaches_the_module_the_checkpoint_and_the_export(gpt2, kind, lora):
    markers = {"metadata": {"keys": ["source"], "prefix_end": "<go>", "special_tokens": ["<go>"]}}
    averaging = stock.EMAWeightAveraging(decay=0.5)
    run, seen = fit(gpt2, Export("export"), averaging, kind=kind, model={"lora": lora}, data=markers, max_steps=3)
    first, second, third = seen.weights
    expected = {name: first[name] / 4 + second[name] / 4 + third[name] / 2 for name in first}
    module = run.lightning_module
    torch.testing.assert_close(weights_of(module), expected)
    run.save_checkpoint("last.ckpt")
    torch.testing.assert_close(weights_of(CausalLM.load_from_checkpoint("last.ckpt")), expected)
    ids = torch.tensor([[len(tiny.tokenizer()), 5, 6]])
    plain = transformers.AutoModelForCausalLM.from_pretrained("export")
    torch.testing.assert_close(plain(ids).logits, module.model(ids).logits)


def test_a_moving_average_is_resumed(gpt2):
    def weights(name, **options):
        callbacks = (stock.EMAWeightAveraging(decay=0.5), Checkpoints(every_n_steps=2))
        run, _ = fit(gpt2, *callbacks, max_steps=4, run_name=name, enable_checkpointing=True, **options)
        return weights_of(run.lightning_module)

    torch.testing.assert_close(weights("whole"), weights("rest", ckpt_path="runs/whole/checkpoints/step-00000002.ckpt"))


def test_stochastic_weight_averaging_reaches_the_export(gpt2):
    averaging = stock.StochasticWeightAveraging(swa_lrs=1e-2, swa_epoch_start=2)
    _, seen = fit(gpt2, Export("export"), averaging, max_epochs=3, limit_train_batches=1)
    # It averages the weights at the start of the second and the third epoch.
    expected = {name: (weight + seen.weights[1][name]) / 2 for name, weight in seen.weights[0].items()}
    torch.testing.assert_close(exported(), expected)


@pytest.mark.parametrize(("model_type", "permanent"), [("gpt2", True), ("llama", True), ("llama", False)])
def test_pruning_reaches_the_export(tmp_path, model_type, permanent):
    options = {"make_pruning_permanent": permanent, "use_lottery_ticket_hypothesis": False}
    pruning = stock.ModelPruning("l1_unstructured", amount=0.5, parameter_names=["weight"], **options)
    folder = tiny.save_causal_lm(tmp_path / "base", model_type, tie_word_embeddings=False)
    run, _ = fit(folder, Export("export"), pruning, **TWO_SHORT_EPOCHS)
    ids = torch.tensor([[4, 5, 6]])
    plain = transformers.AutoModelForCausalLM.from_pretrained("export")
    torch.testing.assert_close(plain(ids).logits, run.lightning_module.model(ids).logits)
    zeros = torch.cat([weight.flatten() == 0 for name, weight in exported().items() if name.endswith("weight")])
    assert zeros.float().mean().item() == pytest.approx(0.75, abs=0.01)


class ThawsTheFirstLayer(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.transformer.h[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model.transformer.h[0], optimizer, initial_denom_lr=1)


def test_a_finetuning_callback_freezes_thaws_and_resumes(gpt2):
    def weights(name, **options):
        callbacks = (ThawsTheFirstLayer(), Checkpoints(every_n_steps=1, keep_last=4))
        return fit(gpt2, *callbacks, run_name=name, enable_checkpointing=True, **TWO_SHORT_EPOCHS, **options)[1].weights

    name = "model.transformer.h.0.mlp.c_fc.weight"
    whole = weights("whole")
    start = weights_of(CausalLM(gpt2))[name]
    assert [torch.equal(each[name], start) for each in whole] == [True, True, False, False]
    torch.testing.assert_close(weights("rest", ckpt_path="runs/whole/checkpoints/step-00000003.ckpt"), whole[3:])


def test_backbone_finetuning_asks_for_a_backbone(gpt2):
    with pytest.raises((MisconfigurationException, AttributeError), match="backbone"):
        fit(gpt2, stock.BackboneFinetuning(), max_steps=1)


@both_trainers
def test_early_stopping_and_model_checkpoint_follow_our_figures(gpt2, kind):
    saving = stock.ModelCheckpoint("best", monitor="val/loss")
    stopping = stock.EarlyStopping("val/loss", min_delta=100, patience=1)
    run, _ = fit(gpt2, saving, stopping, kind=kind, max_epochs=5, limit_train_batches=1, enable_checkpointing=True)
    assert run.global_step == 2
    best = CausalLM.load_from_checkpoint(saving.best_model_path)
    loss = trainer().validate(best, small_data(), verbose=False)[0]["val/loss"]
    assert loss == pytest.approx(saving.best_model_score.item())


def test_monitors_log_beside_our_figures(gpt2):
    throughput = stock.ThroughputMonitor(batch_size_fn=lambda batch: len(batch.input_ids), window_size=2)
    monitors = (stock.LearningRateMonitor(), stock.DeviceStatsMonitor(), throughput)
    run, _ = fit(gpt2, *monitors, max_steps=3, logger=CSVLogger("logs"), log_every_n_steps=1)
    for part in ("lr-AdamW", "cpu_percent", "samples_per_sec", "train/loss"):
        assert any(part in name for name in logged(run)), part


@pytest.mark.parametrize(
    ("bar", "summary"), [(stock.TQDMProgressBar, stock.ModelSummary), (stock.RichProgressBar, stock.RichModelSummary)]
)
def test_lightnings_displays_replace_ours(gpt2, capsys, bar, summary):
    fit(gpt2, bar(), summary(), max_steps=2, enable_progress_bar=True, log_every_n_steps=1)
    shown = "".join(capsys.readouterr())
    assert "Epoch 0" in shown
    assert "loss" in shown


def test_spike_detection_sees_the_loss(gpt2):
    from lightning.fabric.utilities.spike import TrainingSpikeException

    with pytest.raises(TrainingSpikeException):
        fit(gpt2, stock.SpikeDetection(window=1, warmup=1), model={"learning_rate": 10.0}, max_steps=5)


def test_a_checkpoint_written_at_an_exception_is_resumed(gpt2):
    def fail(run, *_):
        if run.global_step == 2:
            raise ZeroDivisionError

    saving = stock.OnExceptionCheckpoint(".")
    with pytest.raises(ZeroDivisionError):
        fit(gpt2, saving, stock.LambdaCallback(on_train_batch_start=fail), max_steps=4, enable_checkpointing=True)
    rest = fit(gpt2, max_steps=4, ckpt_path=saving.ckpt_path)[1]
    torch.testing.assert_close(rest.weights, fit(gpt2, max_steps=4)[1].weights[2:])


def test_a_prediction_writer_gets_every_output(tmp_path):
    written = {}

    class Writer(stock.BasePredictionWriter):
        def write_on_batch_end(self, run, module, prediction, *_):
            written.update(prediction)

    trainer(callbacks=Writer()).predict(*tiny_tasks.build(**tiny_tasks.arguments(tmp_path, "classification")))
    assert sorted(written) == list(range(9))


def test_the_manual_says_what_each_stock_callback_does():
    page = (Path(__file__).parents[2] / "docs/lightning.md").read_text()
    bases = {"Callback", "Checkpoint", "ProgressBar"}
    assert not [name for name in set(stock.__all__) - bases if f"`{name}`" not in page]
