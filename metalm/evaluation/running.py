"""Run requests through a Trainer, so that the device, the precision and the ranks are those of validation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import lightning as L
import numpy as np
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from datamodules.description import DataDescription
from datamodules.errors import MetalmError
from lightning_modules.causal_lm import CausalLM
from lightning_modules.devices import needs_fixed_shapes, readable, strategy_traits
from lightning_modules.loss import TokenLosses
from metalm.evaluation.trees import Layout, PlannedBatch, Request, Targets, collate, plan_batches


class Likelihoods(NamedTuple):
    """One value for each request."""

    nats: np.ndarray  # The summed loss of its targets.
    greedy: np.ndarray  # Whether each of its targets is the likeliest token.


def likelihoods(
    module: CausalLM, description: DataDescription, requests: Sequence[Request], trainer: L.Trainer, batch_tokens: int
) -> Likelihoods:
    """Every rank gets the results of all requests."""
    data = _RequestData(requests, description, batch_tokens)
    outputs = _predict(module, data, trainer)
    if len(outputs) < len(data.loader):
        raise MetalmError("Some batches were not scored. Remove trainer.limit_predict_batches and fast_dev_run.")

    nats = np.zeros(len(requests))
    misses = np.zeros(len(requests), np.int64)
    for number, losses in enumerate(outputs):
        targets = data.loader.targets[number]
        token_nats = losses.each.cpu().flatten().double().numpy()
        is_correct = losses.correct.cpu().flatten().numpy()
        np.add.at(nats, targets.requests, token_nats[targets.places])
        np.add.at(misses, targets.requests, ~is_correct[targets.places])
    parts = [trainer.strategy.broadcast((nats, misses), src=rank) for rank in range(trainer.world_size)]
    nats = np.sum([rank_nats for rank_nats, _ in parts], axis=0)
    misses = np.sum([rank_misses for _, rank_misses in parts], axis=0)
    if not np.isfinite(nats).all():
        raise MetalmError("The model's loss is not finite. Score it with the precision 32-true or bf16-mixed.")
    return Likelihoods(nats, misses == 0)


def _predict(module: CausalLM, data: L.LightningDataModule, trainer: L.Trainer) -> list[TokenLosses]:
    def make_readable(_: Any, inputs: Any, losses: TokenLosses) -> Any:
        return losses._replace(total=None, each=readable(losses.each), correct=readable(losses.correct).bool())  # type: ignore[arg-type]

    description = module.description
    try:
        with module.register_forward_hook(make_readable):
            outputs: Any = trainer.predict(module, datamodule=data, return_predictions=True)
    except MisconfigurationException as error:
        raise MetalmError(f"This Trainer cannot score: {error}\nLeave `trainer` out, or use strategy=ddp.") from error
    finally:
        module.description = description
    return outputs or []


@dataclass
class _Loader:
    """One rank's batches. It is no DataLoader, so that Lightning adds no sampler."""

    batches: list[PlannedBatch]
    requests: Sequence[Request]
    pad_id: int
    targets: dict[int, Targets]  # Of the batches made so far.

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        for number, planned in enumerate(self.batches):
            batch, self.targets[number] = collate(planned, self.requests, self.pad_id)
            yield batch


class _RequestData(L.LightningDataModule):
    """It plans once the module has been set up, because only then is it known what rows the model can take."""

    def __init__(self, requests: Sequence[Request], description: DataDescription, batch_tokens: int) -> None:
        super().__init__()
        self._requests = requests
        self._description = description
        self._batch_tokens = batch_tokens

    def describe(self) -> DataDescription:
        return self._description

    def total_steps(self) -> int:
        return 0

    def predict_dataloader(self) -> _Loader:
        trainer: Any = self.trainer
        runner = trainer.lightning_module.runner
        layout = Layout(
            seq_len=self._description.seq_len,
            batch_tokens=self._batch_tokens,
            packs=runner.isolates,
            branches=runner.branches,
            fixed_shapes=needs_fixed_shapes(trainer.strategy.root_device),
            devices=strategy_traits(trainer).devices_per_process,
        )
        batches = plan_batches(self._requests, layout)
        # Sharded weights are gathered by all ranks together, so every rank needs the same number of batches.
        empty = batches[-1]._replace(rows=[[] for _ in batches[-1].rows])
        batches += [empty] * (-len(batches) % trainer.world_size)
        own = batches[trainer.global_rank :: trainer.world_size]
        self.loader = _Loader(own, self._requests, self._description.pad_id, {})
        return self.loader
