"""A short fit of any task that reports what happened, as a job for `run_jobs` or to call for a reference."""

import contextlib
from unittest import mock

import lightning
import torch
from lightning.pytorch.callbacks import Callback

import metalm
from datamodules.store import jobs
from lightning_modules.settings import Lora

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
# AdamW turns rounding in a near-zero gradient into a whole step, so weights are compared at a share of the rate.
LEARNING_RATE = 1e-3


def fit(
    model,
    data,
    trainer,
    task=("CausalLM", "MetadataDataModule"),
    save=None,
    resume=None,
    export=None,
    then_validate=None,
    make_trainer=None,
    deferred=False,
):
    """Train four steps and validate.

    Args:
        model, data, trainer: Arguments for the three constructors.
        task: The module's and the data module's names in `metalm`.
        save: Where to write a checkpoint after the second step.
        resume: A checkpoint to start from.
        export: Where to export to afterwards.
        then_validate: A checkpoint to load into the trained module, and validate.
        make_trainer: Stands in for `metalm.Trainer`.
        deferred: Whether to make the module under `init_module`.
    """
    lightning.seed_everything(0, verbose=False)
    adapters = {"lora": Lora(**model["lora"])} if "lora" in model else {}
    data_module = getattr(metalm, task[1])(**{"seq_len": 32, "cache_dir": "cache"} | data)
    witness = Witness(save)
    settings = QUIET | {"max_steps": 4, "callbacks": [witness]} | trainer
    runner = (make_trainer or metalm.Trainer)(**settings)
    with runner.init_module() if deferred else contextlib.nullcontext():
        module = getattr(metalm, task[0])(**{"learning_rate": LEARNING_RATE, "warmup_steps": 0} | model | adapters)
    with mock.patch.object(jobs, "building", wraps=jobs.building) as build:
        runner.fit(module, data_module, ckpt_path=resume)
    state = runner.strategy.lightning_module_state_dict()
    result = witness.seen | {
        "strategy": type(runner.strategy).__name__,
        "steps": runner.global_step,
        "stores_built": [call.args[0].name for call in build.call_args_list],
        "weights": {name: weight.to("cpu", copy=True) for name, weight in state.items() if not weight.is_meta},
        "tied_afterwards": _is_tied(module),
    }
    witness.validated.clear()
    result["metrics"] = runner.validate(module, data_module, verbose=False)[0]
    result["validated"] = list(witness.validated)
    if export:
        module.export(export)
    if then_validate:
        result["reloaded_metrics"] = runner.validate(module, data_module, ckpt_path=then_validate, verbose=False)[0]
    return result


class Witness(Callback):
    """Looks at a run from the inside."""

    def __init__(self, save):
        self.save, self.seen, self.validated = save, {}, []

    def on_train_start(self, trainer, module):
        weights = list(module.parameters())
        self.seen["device"] = str(weights[0].device)
        self.seen["tied"] = _is_tied(module)
        self.seen["share_held"] = sum(_local(w).numel() for w in weights) / sum(w.numel() for w in weights)
        if torch.distributed.is_initialized():
            self.seen["backend"] = str(torch.distributed.get_backend())
        if module.hparams["compile"]:
            return  # A hook would give its layer a graph of its own.
        # A linear layer of the body, since a fused loss never calls the head.
        head = module.model.get_output_embeddings()
        kinds = ("Linear", "Conv1D")
        layer = next(part for part in module.model.modules() if type(part).__name__ in kinds and part is not head)
        layer.register_forward_hook(self._note_dtypes)

    def _note_dtypes(self, layer, inputs, output):
        self.seen.update(compute_dtype=str(output.dtype), weight_dtype=str(layer.weight.dtype))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if "gradients" not in self.seen:
            gradients = {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
            self.seen["gradients"] = {
                name: _whole(gradient).to("cpu", copy=True) for name, gradient in gradients.items()
            }

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.save and trainer.global_step == 2 and (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            trainer.save_checkpoint(self.save)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.validated += batch.info.examples.tolist()

    def on_train_end(self, trainer, module):
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.seen["loss_scale"] = scaler and scaler.get_scale()


def assert_same_run(result, reference, tolerance=1e-5):
    """The first gradient, the last weights and the validation figures are the reference's."""
    torch.testing.assert_close(result["gradients"], reference["gradients"], atol=tolerance, rtol=10 * tolerance)
    assert_same_end(result, reference, tolerance)


def assert_same_end(result, reference, tolerance=1e-5):
    torch.testing.assert_close(result["weights"], reference["weights"], atol=LEARNING_RATE / 10, rtol=0)
    torch.testing.assert_close(result["metrics"], reference["metrics"], atol=0, rtol=tolerance)


def _is_tied(module):
    head = module.model.get_output_embeddings()
    return head is not None and head.weight is module.model.get_input_embeddings().weight


def _local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
