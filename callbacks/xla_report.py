"""What XLA compiled, ran and moved, and a guard against compiling late."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

import fsspec
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from datamodules.errors import MetalmError
from lightning_modules.metrics import log_scalars, logs_now

# A graph's first use creates state, such as gradients, that its second use reads; so the two differ.
WARM_UP_USES = 2
# torch_xla counts `Tensor.item()` among its fallbacks. It computes nothing, and is already counted as a transfer.
_READING_A_SCALAR = "aten::_local_scalar_dense"


class LateCompilationWarning(UserWarning):
    """XLA compiled a graph again after its warm-up."""


@dataclass(frozen=True)
class XLACounts:
    """torch_xla's running totals. Subtract two readings to measure the work between them."""

    compilations: int = 0
    compile_seconds: float = 0.0
    executions: int = 0
    execute_seconds: float = 0.0
    transfers_to_device: int = 0
    transfers_to_host: int = 0
    fallbacks: int = 0

    @classmethod
    def read(cls) -> "XLACounts":
        compiling = _timing("CompileTime")
        executing = _timing("ExecuteTime", "ExecuteReplicatedTime")
        return cls(
            compilations=compiling.calls,
            compile_seconds=compiling.seconds,
            executions=executing.calls,
            execute_seconds=executing.seconds,
            transfers_to_device=_timing("TransferToDeviceTime").calls,
            transfers_to_host=_timing("TransferFromDeviceTime").calls,
            fallbacks=fallback_operations().total(),
        )

    def __sub__(self, earlier: "XLACounts") -> "XLACounts":
        return XLACounts(*(getattr(self, field.name) - getattr(earlier, field.name) for field in fields(self)))


class _Timing(NamedTuple):
    calls: int
    seconds: float


def _timing(*names: str) -> _Timing:
    from torch_xla.debug import metrics

    recorded = [data for data in map(metrics.metric_data, names) if data]
    calls = sum(count for count, *_ in recorded)
    nanoseconds = sum(total for _, total, *_ in recorded)
    return _Timing(calls, nanoseconds / 1e9)


def fallback_operations() -> Counter[str]:
    """Calls of operations that XLA lacks, which torch_xla ran on the host instead."""
    from torch_xla.debug import metrics

    names = [name for name in metrics.counter_names() if name.startswith("aten::") and name != _READING_A_SCALAR]
    return Counter({name: metrics.counter_value(name) or 0 for name in names})


def _compilations() -> int:
    # A counter, because this is read twice a batch, and a timing comes with a copy of its last thousand samples.
    from torch_xla.debug import metrics

    return int(metrics.counter_value("UncachedCompile") or 0)


def _shapes(value: Any, name: str = "batch") -> Iterator[str]:
    if isinstance(value, Tensor):
        yield f"{name} {list(value.shape)}"
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, item in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _shapes(item, str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _shapes(item, f"{name}[{index}]")


class XLAReport(Callback):
    """Logs XLA's totals under `xla/`, prints them at the end, and notices late compilations. Idle on other devices.

    A compilation is late when it comes after a batch shape's first two optimizer steps, or its first two batches of
    evaluation; or when it is for a new shape beyond `max_shapes`; or when the code between batches keeps compiling.

    Args:
        on_late_compilation: Whether to warn, once for each shape, or to stop the run.
        max_shapes: The most batch shapes that training, or evaluation, is expected to have.
        report_file: Where to write torch_xla's full metrics report. A relative path starts at the run's log folder.
    """

    def __init__(
        self,
        on_late_compilation: Literal["warn", "fail"] = "warn",
        max_shapes: int = 16,
        report_file: str | None = None,
    ) -> None:
        if on_late_compilation not in ("warn", "fail"):
            raise MetalmError(f"on_late_compilation is {on_late_compilation!r}. Set it to warn or fail.")
        self.on_late_compilation = on_late_compilation
        self.max_shapes = max_shapes
        self.report_file = report_file
        self.late_compilations = 0
        self._active = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._active = trainer.strategy.root_device.type == "xla"
        if not self._active:
            return
        self.late_compilations = 0
        self._start = XLACounts.read()
        self._earlier_fallbacks = fallback_operations()
        self._seen = _compilations()
        self._uses: dict[str, Counter[str]] = {}
        self._compiling_gaps: Counter[tuple[str, str]] = Counter()
        self._previous = ""
        self._warned: set[str] = set()
        self._step = trainer.global_step

    @property
    def counts(self) -> XLACounts:
        """The work since this fit, validation, test or prediction began."""
        return XLACounts.read() - self._start

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = trainer.global_step
        self._begin(trainer, "training", batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._active:
            return
        self._end("training", batch, completes_a_use=trainer.global_step > self._step)
        if logs_now(trainer, batch_idx):
            self._previous += ", logged"
            self._log(trainer)
        if trainer.is_last_batch:
            self._previous += ", last"

    def _begin_evaluation(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._step = trainer.global_step
        self._begin(trainer, "evaluation", batch)

    def _end_evaluation(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._active:
            self._end("evaluation", batch, completes_a_use=True)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_evaluation
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_evaluation

    def _new_compilations(self) -> int:
        before = self._seen
        self._seen = _compilations()
        return self._seen - before

    def _begin(self, trainer: Trainer, phase: str, batch: Any) -> None:
        count = self._new_compilations() if self._active else 0
        if not count:
            return
        # Logging, or the end of a validation, may first happen at any step. So each kind of gap has its own warm-up.
        gap = (self._previous, phase)
        self._compiling_gaps[gap] += 1
        if self._compiling_gaps[gap] > WARM_UP_USES:
            place = f"before a batch of {phase} ({', '.join(_shapes(batch))})"
            self._late(count, place, "Look for a callback or a hook whose tensors change shape.")

    def _end(self, phase: str, batch: Any, completes_a_use: bool) -> None:
        shapes = ", ".join(_shapes(batch))
        uses = self._uses.setdefault(phase, Counter())
        earlier_uses = uses[shapes]
        uses[shapes] += completes_a_use
        self._previous = phase
        count = self._new_compilations()
        if not count:
            return
        if earlier_uses >= WARM_UP_USES:
            remedy = "Look for boolean indexing, or a size or a branch that depends on the data or the step."
            self._late(count, f"in a batch of {phase} whose shapes had warmed up ({shapes})", remedy)
        elif list(uses).index(shapes) >= self.max_shapes:
            remedy = f"There are over {self.max_shapes} batch shapes: pad to fixed lengths, or raise max_shapes."
            self._late(count, f"in a batch of {phase} with new shapes ({shapes})", remedy, cause=phase)

    def _late(self, count: int, place: str, remedy: str, cause: str | None = None) -> None:
        self.late_compilations += count
        message = f"XLA compiled again at step {self._step}, {place}. {remedy}"
        if self.on_late_compilation == "fail":
            raise MetalmError(message)
        if (cause or place) not in self._warned:
            self._warned.add(cause or place)
            warnings.warn(message, LateCompilationWarning, stacklevel=1)

    def _log(self, trainer: Trainer) -> None:
        values = asdict(self.counts) | {"late_compilations": self.late_compilations}
        log_scalars(trainer, {f"xla/{name}": value for name, value in values.items()})

    def summary(self) -> str:
        counts = self.counts
        fallbacks = fallback_operations() - self._earlier_fallbacks
        return (
            f"XLA compiled {counts.compilations} graphs in {counts.compile_seconds:.1f} s "
            f"({self.late_compilations} late), and ran {counts.executions} in {counts.execute_seconds:.1f} s.\n"
            f"Transfers: {counts.transfers_to_device} to the device, {counts.transfers_to_host} to the host.\n"
            f"Fallbacks to the host: {', '.join(f'{name} x {n}' for name, n in fallbacks.most_common()) or 'none'}."
        )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # A run that failed on a late compilation is the one whose report is wanted most.
        if self._active and self._uses:
            self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        if not self._active:
            return
        from torch_xla.debug import metrics

        self._active = False
        rank_zero_info(self.summary())
        if self.report_file:
            path = self.report_file
            if "://" not in path and not Path(path).is_absolute():
                path = f"{trainer.log_dir or trainer.default_root_dir}/{path}"
            with fsspec.open(path, "w") as file:
                file.write(metrics.metrics_report())
