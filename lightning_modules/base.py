"""The Lightning shell that every task shares. A task adds its forward pass and its metrics."""

import abc
import dataclasses
import json
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import lightning as L
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from datamodules.description import DataDescription, DescribedData
from datamodules.errors import MetalmError, require_at_least, require_choice
from lightning_modules import devices
from lightning_modules.network import loading
from lightning_modules.network.fused import fuse_llama_layers
from lightning_modules.network.lora import Lora, add_adapters
from lightning_modules.network.packed import first_position
from lightning_modules.training import checkpoint as checkpoints
from lightning_modules.training.export import write_export
from lightning_modules.training.logging import log_scalars, logs_now
from lightning_modules.training.metrics import FiniteSteps
from lightning_modules.training.muon import muon_groups
from lightning_modules.training.optimization import (
    OptimizerName,
    Schedule,
    ScheduleName,
    allocate_state,
    clip_gradients,
    decay_groups,
    make_optimizer,
)

# They say how the model is loaded or computed, so a resumed run may change them.
_FREE_ON_RESUME = {"activation_checkpointing", "compile", "trust_remote_code", "allow_pickle", "loss"}


class TaskModule(L.LightningModule, abc.ABC):
    """A transformers model at `.model`, and how to train it.

    Args:
        name_or_path: A Hub name or a local folder.
        config: Changes to the model's config. With a `model_type` and no name, a new model.
        pretrained: Whether to load the weights, or only the shape.
        learning_rate: The peak of the schedule.
        weight_decay: On matrices. Biases, norms and embeddings have none.
        optimizer: `adamw`; `adafactor`, which keeps almost no state; or `muon` for the hidden matrices, with AdamW
            for the rest.
        betas: AdamW's.
        schedule: What follows the warm-up. `wsd` holds the peak, then falls over the last `decay_fraction` of the run.
        warmup_steps: Optimizer steps, or below 1 a share of the run.
        min_lr_ratio: Where the schedule ends, as a share of the peak.
        decay_fraction: See `schedule`.
        max_grad_norm: Clip gradients to this norm, unless the Trainer sets its own. 0 turns clipping off.
        activation_checkpointing: Recompute activations in the backward pass: less memory, about a third more time.
        lora: Train low-rank adapters instead of the weights.
        compile: Run the layers through `torch.compile`.
        weights_dtype: `bfloat16` halves the frozen weights under LoRA.
        trust_remote_code: Run the code that comes with a model.
        allow_pickle: Load weights that are not safetensors.
    """

    _task: ClassVar[str]
    _auto_class: ClassVar[str]

    def __init__(
        self,
        name_or_path: str | Path | None = None,
        *,
        config: dict[str, Any] | None = None,
        pretrained: bool = True,
        learning_rate: float = 5e-5,
        weight_decay: float = 0.01,
        optimizer: OptimizerName = "adamw",
        betas: tuple[float, float] = (0.9, 0.999),
        schedule: ScheduleName = "linear",
        warmup_steps: float = 0.05,
        min_lr_ratio: float = 0.0,
        decay_fraction: float = 0.2,
        max_grad_norm: float = 1.0,
        activation_checkpointing: bool = False,
        lora: Lora | None = None,
        compile: bool = False,
        weights_dtype: Literal["float32", "bfloat16"] = "float32",
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        lora = Lora(**lora) if isinstance(lora, dict) else lora
        require_choice("model.optimizer", optimizer, get_args(OptimizerName))
        require_choice("model.schedule", schedule, get_args(ScheduleName))
        require_choice("model.weights_dtype", weights_dtype, ("float32", "bfloat16"))
        for name in (
            "learning_rate",
            "weight_decay",
            "warmup_steps",
            "min_lr_ratio",
            "decay_fraction",
            "max_grad_norm",
        ):
            require_at_least(f"model.{name}", settings[name], 0)
        # Plain values only, so that checkpoints load with weights_only=True. A subclass adds its own.
        self._settings: dict[str, Any] = json.loads(
            json.dumps(settings | {"lora": lora and dataclasses.asdict(lora)}, default=str)
        )
        self._lora = lora
        self.description: DataDescription | None = None
        self._trained_on: DataDescription | None = None  # Scoring other data does not change this one.
        self.model = self._load()
        self._prepared = self._compiled = False
        self._metrics: Any = nn.ModuleDict({f"{stage}_": self._metric(stage) for stage in ("train", "val", "test")})
        self._finite = FiniteSteps()
        self._first_step = 0
        self._step_figures: tuple[float, Tensor] | None = None
        self._random_states: dict[str, Tensor] | None = None

    @abc.abstractmethod
    def _metric(self, stage: str) -> Metric:
        """A metric whose `compute` gives the figures of `train`, `val` or `test` by name, as numbers."""

    @abc.abstractmethod
    def _summed_loss(self, batch: Any, metric: Metric) -> Tensor:
        """Call `self(batch)`, update the metric, and give the loss summed over the batch's targets."""

    def _adapt(self, data: DataDescription) -> None:
        """Once, on the host and before any adapters: fit the model to the data."""
        given = "vocab_size" in (self._settings["config"] or {})
        loading.fit_vocabulary(self.model, data, exactly=self._weights is None and not given)

    def _check(self, data: DataDescription) -> None:
        """Before each run: refuse data that the model cannot take."""
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        if positions and data.seq_len > (positions := positions - first_position(self.model)) > 0:
            raise MetalmError(f"data.seq_len is {data.seq_len}, and the model has {positions} positions. Lower it.")

    def _trained_beside_adapters(self, data: DataDescription) -> list[nn.Parameter]:
        """Weights that are new, and so cannot stay frozen under LoRA."""
        layers = (self.model.get_input_embeddings(), self.model.get_output_embeddings()) if data.added_tokens else ()
        return [layer.weight for layer in layers if layer is not None]

    @property
    def _weights(self) -> str | None:
        return self._settings["name_or_path"] if self._settings["pretrained"] else None

    def _load(self, **overrides: Any) -> Any:
        name, trust = self._settings["name_or_path"], self._settings["trust_remote_code"]
        config = loading.load_config(name, (self._settings["config"] or {}) | overrides, trust)
        dtype = getattr(torch, self._settings["weights_dtype"])
        pickled = self._settings["allow_pickle"]
        fuse_llama_layers(model := loading.load_model(self._auto_class, config, self._weights, dtype, trust, pickled))
        return model

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer that goes with the model, with any markers that training added."""
        from transformers import AutoTokenizer

        if (found := self._default_tokenizer()) is None:
            raise MetalmError("A model made from a config has no tokenizer until it has been given data.")
        return AutoTokenizer.from_pretrained(found, trust_remote_code=False) if isinstance(found, str) else found

    def _default_tokenizer(self) -> Any:
        """What a data module without a tokenizer uses."""
        known = self._trained_on or self.description
        return known.load_tokenizer() if known else self._settings["name_or_path"]

    def prepare(self, data: DataDescription) -> None:
        """Make the model ready for this data. `setup` calls it, so it is only needed without a Trainer."""
        if data.task != self._task:
            raise MetalmError(
                f"The model is for the task {self._task} and the data for {data.task}. Change one of them."
            )
        if not self._prepared:
            self._adapt(data)
            if self._lora:
                add_adapters(self.model, self._lora, self._trained_beside_adapters(data))
            self._prepared = True
        elif data.vocab_size > self.model.get_input_embeddings().weight.shape[0]:
            loading.fit_vocabulary(self.model, data, exactly=False)
            for weight in self._trained_beside_adapters(data):
                weight.requires_grad_(True)
        self._check(data)
        self.description = data

    def setup(self, stage: str) -> None:
        trainer, device = self.trainer, self.trainer.strategy.root_device
        if (wanted := getattr(trainer.accelerator, "device_type", device.type)) != device.type:
            raise MetalmError(
                f"The accelerator is {wanted}, but the strategy would run on {device}. Use metalm.Trainer."
            )
        if isinstance(data := trainer.datamodule, DescribedData):  # type: ignore[attr-defined]
            self.prepare(data.describe())
        elif self.description is None:
            raise MetalmError(
                "Pass the data module itself to the Trainer, or first call model.prepare(data.describe())."
            )
        if stage == "fit":
            self._trained_on = self.description
        if self._settings["activation_checkpointing"]:
            devices.checkpoint_activations(self.model, device)
        if self._settings["compile"] and devices.needs_fixed_shapes(device):
            raise MetalmError("XLA compiles by itself. Set model.compile=false.")
        if self._settings["compile"] and not self._compiled:
            loading.compile_layers(self.model)
            self._compiled = True

    def configure_optimizers(self) -> Any:
        settings, data = self._settings, self.trainer.datamodule  # type: ignore[attr-defined]
        warmup, total = settings["warmup_steps"], 0
        if 0 < warmup < 1 or settings["schedule"] not in ("constant", "inverse_sqrt"):
            total = (
                data.total_steps() if isinstance(data, DescribedData) else int(self.trainer.estimated_stepping_batches)
            )
        warmup = round(warmup * total if warmup < 1 else warmup)
        schedule = Schedule(settings["schedule"], total, warmup, settings["min_lr_ratio"], settings["decay_fraction"])
        groups = decay_groups(self.model, settings["weight_decay"])
        if settings["optimizer"] == "muon":
            groups = muon_groups(self.model, groups)
        # A fused optimizer unscales fp16 gradients itself, too late for clipping.
        optimizer = make_optimizer(
            settings["optimizer"], groups, settings["learning_rate"], tuple(settings["betas"]), not self._scales_loss
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule.factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @property
    def _scales_loss(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def on_train_start(self) -> None:
        self._first_step = self.global_step
        allocate_state(self.trainer.optimizers[0])
        self._finite.reset()
        self._metrics["train_"].reset()
        if self._random_states:
            checkpoints.restore_random_states(self, self._random_states)
            self._random_states = None

    def on_fit_start(self) -> None:
        self.train()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Lightning frees the last step's gradients only after the forward pass, which is when memory is fullest.
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.trainer.optimizers[0].zero_grad()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # The step that Lightning logs at. A resume at a validation point counts one too many.
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = self.global_step
        loss = self._summed_loss(batch, self._metrics["train_"])
        self._finite.update(loss, ends_step=False)
        # Lightning averages over accumulated batches and over ranks. Undo both, and divide by the whole step's targets.
        return loss * (self.trainer.accumulate_grad_batches * self.trainer.world_size) / batch.step_targets.clamp(min=1)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        limit = self._settings["max_grad_norm"] if gradient_clip_val is None else gradient_clip_val
        by_value = gradient_clip_algorithm == "value"
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = clip_gradients(self.trainer.strategy.model, weights, limit, by_value)
        # Under fp16 an infinite gradient is how the scaler finds its scale, and that step is skipped.
        self._finite.update(torch.zeros_like(norm) if self._scales_loss else norm, ends_step=True)
        self._step_figures = (optimizer.param_groups[0]["lr"], norm)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        devices.cut_graph(self.device)
        if logs_now(self.trainer, batch_idx) and self._step_figures:
            self._require_finite()
            rate, norm = self._step_figures
            figures = self._take("train") | {"train/learning_rate": rate, "train/grad_norm": norm.cpu().item()}
            log_scalars(self.trainer, figures)

    def on_train_end(self) -> None:
        self._require_finite()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, "test")

    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn == "fit":  # Lightning would log this pass one step before the training figures.
            self.trainer.fit_loop.epoch_loop._batches_that_stepped = self.global_step
        self._metrics["val_"].reset()  # An interrupted pass leaves its sums.

    def on_test_epoch_start(self) -> None:
        self._metrics["test_"].reset()

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _evaluate(self, batch: Any, stage: str) -> None:
        self._summed_loss(batch, self._metrics[f"{stage}_"])
        devices.cut_graph(self.device)

    def _take(self, stage: str) -> dict[str, float]:
        metric = self._metrics[f"{stage}_"]
        figures = {f"{stage}/{name}": value for name, value in metric.compute().items()}
        metric.reset()
        return figures

    def _log_evaluation(self, stage: str) -> None:
        for name, value in self._take(stage).items():
            # Every rank has the same value, and the maximum leaves it exact.
            tensor = torch.tensor(value, dtype=devices.sum_dtype(self.device))
            tensor = tensor if self.trainer.world_size == 1 else tensor.to(self.device)
            self.log(name, tensor, reduce_fx="max", sync_dist=self.trainer.world_size > 1, batch_size=1)

    def _require_finite(self) -> None:
        if self._finite.update_called and (good := self._finite.compute()) is not None:
            raise MetalmError(
                f"The loss or its gradient was not finite at step {self._first_step + good + 1}, so the run stops, and "
                "its checkpoints stay as they were.\nLower model.learning_rate, or use bf16-mixed or 32-true precision."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._require_finite()
        assert self.description is not None
        checkpoint["metalm"] = {
            "format_version": checkpoints.FORMAT_VERSION,
            "settings": self._settings,
            "model_config": json.loads(self.model.config.to_json_string(use_diff=False)),
            "description": (self._trained_on or self.description).to_dict(),
            "random_states": checkpoints.random_states(self),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        own = checkpoints.own_part(checkpoint)
        if self.trainer.state.fn != "fit":
            if own["settings"]["lora"] != self._settings["lora"] or own["description"]["task"] != self._task:
                raise MetalmError(
                    "The checkpoint has another task or model.lora. Use the config of the run that saved it."
                )
            return
        checkpoints.require_same_data(self, checkpoint)
        # The optimizer's state holds the old rate and decay, so a new value would be ignored.
        for name, saved in own["settings"].items():
            now = self._settings.get(name)
            moved = name == "name_or_path" and saved and now and Path(saved).name == Path(now).name
            if name not in _FREE_ON_RESUME and saved != now and not moved:
                raise MetalmError(
                    f"Cannot resume: model.{name} was {saved!r} and is {now!r}.\n"
                    "Undo the change, or start a new run from an export of the checkpoint."
                )
        self._random_states = own["random_states"]

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, **overrides: Any) -> Self:  # type: ignore[override]
        """Rebuild the model and its tokenizer from the checkpoint alone. `overrides` change the settings."""
        checkpoint = checkpoints.read_checkpoint(checkpoint_path)
        own = checkpoints.own_part(checkpoint)
        data = DataDescription(**own["description"])
        if data.task != cls._task:
            raise MetalmError(
                f"{checkpoint_path} is for the task {data.task}, not {cls._task}. Use that task's module."
            )
        # Whether to run remote code is for the caller to say, never for the file.
        settings = own["settings"] | {"trust_remote_code": False} | overrides
        rebuilt = {"name_or_path": None, "config": own["model_config"], "pretrained": False}
        with torch.random.fork_rng(devices=[]):
            module = cls(**settings | rebuilt)
            module.prepare(data)
        module._settings |= {name: settings[name] for name in rebuilt}
        module._trained_on = data
        module.load_state_dict(checkpoint["state_dict"])
        return module.to(map_location or "cpu")

    def export(self, folder: str | Path) -> None:
        """Write safetensors, the tokenizer and the metadata format to a folder that plain transformers loads.

        During a run on several ranks, every rank must call it.
        """
        if self.description is None:
            raise MetalmError("There is nothing to export yet. Fit the module, or call model.prepare(data.describe()).")
        self._require_finite()
        trainer = self._trainer
        running = trainer is not None and trainer.strategy.lightning_module is self
        state = trainer.strategy.lightning_module_state_dict() if trainer and running else self.state_dict()
        if trainer is None or trainer.is_global_zero:
            own = {name.removeprefix("model."): weight for name, weight in state.items() if name.startswith("model.")}
            write_export(self.model, own, self._lora, self._trained_on or self.description, str(folder))
