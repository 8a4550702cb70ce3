"""Score token sequences with a causal model, after the BOS and the metadata prefix that it was trained with."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import lightning as L
import numpy as np
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from datamodules.batches import TokenBatch
from datamodules.description import DataDescription
from datamodules.errors import MetalmError, RecordError, require_at_least
from datamodules.metadata.config import MetadataConfig, trained_format
from datamodules.metadata.document import read_document
from datamodules.read.records import Record
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.causal import MetadataDataModule
from datamodules.tasks.prompts import opening_tokens
from lightning_modules.attention.packed import BranchingBatch
from lightning_modules.causal_lm import CausalLM
from lightning_modules.devices import needs_fixed_shapes, readable, strategy_traits
from lightning_modules.loss import TokenLosses
from metalm.evaluation.trees import Layout, PlannedBatch, Request, Targets, collate, common_length, plan_batches
from metalm.models import open_model, stored_description
from metalm.trainer import scoring_trainer

_BATCH_TOKENS = 2048
_BATCH_TOKENS_ON_GPU = 16_384
_LONGEST_DEFAULT = 2048


class Choice(NamedTuple):
    """A context, and the continuation whose likelihood is wanted."""

    context: str
    continuation: str


class EncodedChoice(NamedTuple):
    tokens: np.ndarray
    targets: int  # How many of the last tokens are scored.
    target_bytes: int  # The size of their text.


class Likelihoods(NamedTuple):
    """One value for each request."""

    nats: np.ndarray  # The summed loss of its targets.
    greedy: np.ndarray  # Whether each of its targets is the likeliest token.


@contextmanager
def kept_on_device(module: L.LightningModule) -> Iterator[None]:
    """Lightning moves a module to the CPU after every loop. Within this block, that waits until the block ends."""
    if "cpu" in vars(module):  # An enclosing block has already put it off.
        yield
        return
    requested: list[bool] = []
    module.cpu = functools.partial(_put_off_moving, module, requested)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del module.cpu
        if requested:
            module.cpu()


def _put_off_moving(module: L.LightningModule, requested: list[bool]) -> L.LightningModule:
    if module.device.type == "xla":  # Its strategy ties and shards the weights as it moves them, each time.
        return type(module).cpu(module)
    requested.append(True)
    return module


class Scorer:
    """A model with its tokenizer, its metadata format and a Trainer, which gives the device, precision and ranks.

    Args:
        keys: The metadata keys for a model that metalm did not train, which gets the default format.
    """

    def __init__(
        self,
        model: CausalLM | str | Path,
        keys: Iterable[str] = (),
        *,
        seq_len: int | None = None,
        batch_tokens: int | None = None,
        trainer: L.Trainer | None = None,
    ) -> None:
        self.module = cast(CausalLM, open_model(model, CausalLM.task))
        self.module.require_trained()
        stored = stored_description(self.module) or {"metadata": {"keys": list(keys)}, "seq_len": self._positions()}
        self.seq_len: int = stored["seq_len"] if seq_len is None else seq_len
        require_at_least("seq_len", self.seq_len, 4)
        self.was_packed = bool(stored.get("packed"))
        self.as_trained = trained_format(stored)
        # Values that the caller gives are written even if training never showed their keys.
        self.config = dataclasses.replace(self.as_trained, condition="real", leave_out=[])
        self.vocabulary = Vocabulary(self.module.tokenizer, self.config.special_tokens)
        if self.vocabulary.bos_id is None:
            raise MetalmError("The tokenizer has no BOS or EOS token to open a text with. Set its eos_token.")
        # Buckets, because every model can take those. Rows are still packed where the model allows it.
        self._description = MetadataDataModule(
            tokenizer=self.vocabulary.tokenizer, seq_len=self.seq_len, metadata=self.config, rows="buckets"
        ).describe()
        self.trainer = trainer or scoring_trainer(self.module)
        # A GPU idles on small batches. The chunked loss makes large ones cheap, since it never holds all the logits.
        takes_large = self.trainer.strategy.root_device.type == "cuda" and self.module.hparams["loss"] == "chunked"
        default_tokens = _BATCH_TOKENS_ON_GPU if takes_large else _BATCH_TOKENS
        self.batch_tokens = default_tokens if batch_tokens is None else batch_tokens
        require_at_least("batch_tokens", self.batch_tokens, 1)
        self._openings: dict[str, np.ndarray] = {}

    def _positions(self) -> int:
        config = self.module.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return min(positions, _LONGEST_DEFAULT) if positions and positions > 0 else _LONGEST_DEFAULT

    def prefix_values(self, record: Record, text: str = "") -> dict[str, Any]:
        """The values that a record has for the keys of the model's prefix."""
        try:
            values = read_document(record.fields, text, self.config).values
        except RecordError as error:
            raise MetalmError(f"{record.place}: {error}\nFix the record, or give the metadata to use.") from None
        return {key: value for key, value in values.items() if key not in self.config.suffix_keys}

    def record_opening(self, record: Record) -> np.ndarray:
        """BOS and the prefix that training would give this record."""
        values = self.prefix_values(record)
        try:
            return self._opening(values, self.as_trained)
        except MetalmError as error:
            raise MetalmError(f"{record.place}: {error}") from None

    def opening(self, values: Mapping[str, Any]) -> np.ndarray:
        """BOS and the prefix for these values."""
        if not isinstance(values, Mapping):
            raise MetalmError(f"metadata is {values!r}. Give values by key, as in {{url: example.org}}, or {{}}.")
        return self._opening(values, self.config) if values else np.array([self.vocabulary.bos_id], np.int32)

    def _opening(self, values: Mapping[str, Any], config: MetadataConfig) -> np.ndarray:
        key = json.dumps([dict(values), config is self.config], default=str)
        if key not in self._openings:
            self._openings[key] = np.array(opening_tokens(values, (), self.vocabulary, config, self.seq_len), np.int32)
        return self._openings[key]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self.vocabulary.encode(texts)]

    def encode_choices(self, choices: Sequence[Choice]) -> list[EncodedChoice]:
        """Tokenise the choices of one question, so that their losses can be compared.

        Each text is tokenised in one piece, as in training, and whitespace that ends a context is scored. A token may
        span the context and one continuation. Then all the choices are scored from that token on, so that all pay for
        the same part of the context. Where the contexts differ, such a continuation is tokenised apart instead.
        """
        texts = ["".join(choice) for choice in choices]
        contexts = [choice.context.rstrip() for choice in choices]
        distinct = list(dict.fromkeys(contexts))
        encoded = self.encode([*texts, *distinct])
        wholes = encoded[: len(texts)]
        if len(distinct) == 1:
            (context,), before = distinct, encoded[-1]
            start = min(common_length(before, whole) for whole in wholes)
            repeated = self.vocabulary.decode(before[start:].tolist()) if start < len(before) else ""
            return [
                EncodedChoice(whole, len(whole) - start, len((repeated + text.removeprefix(context)).encode()))
                for text, whole in zip(texts, wholes, strict=True)
            ]
        context_tokens = dict(zip(distinct, encoded[len(texts) :], strict=True))
        encoded_choices = []
        for text, context, whole in zip(texts, contexts, wholes, strict=True):
            before = context_tokens[context]
            rest = text.removeprefix(context)
            if common_length(before, whole) < len(before):
                whole = np.concatenate([before, *self.encode([rest])])
            encoded_choices.append(EncodedChoice(whole, len(whole) - len(before), len(rest.encode())))
        return encoded_choices

    def request(self, opening: np.ndarray, text: np.ndarray, targets: int) -> Request:
        """Score the text's last `targets` tokens. A text that is too long loses its start, and keeps the opening."""
        budget = self.seq_len + 1 - len(opening)  # The last token is a label and no input.
        if not targets:
            raise RecordError("an answer has no tokens.\nFix or remove it.")
        if targets > budget:
            raise RecordError(
                f"the answer has {targets} tokens, and seq_len {self.seq_len} leaves {budget}.\n"
                "Raise seq_len, or remove the item."
            )
        tokens = np.concatenate([opening, text[-budget:]])
        return Request(tokens, len(tokens) - targets)

    def truncates(self, opening: np.ndarray, text: np.ndarray) -> bool:
        return len(opening) + len(text) > self.seq_len + 1

    def likelihoods(self, requests: Sequence[Request]) -> Likelihoods:
        """The ranks share the requests, and every rank gets the results of all."""
        nats = np.zeros(len(requests))
        misses = np.zeros(len(requests), np.int64)
        if not requests:
            return Likelihoods(nats, misses == 0)
        data = _RequestData(requests, self._description, self.batch_tokens)
        outputs = self._predict(data)
        if len(outputs) < len(data.loader):
            raise MetalmError("Some batches were not scored. Remove trainer.limit_predict_batches and fast_dev_run.")
        for number, losses in enumerate(outputs):
            targets = data.loader.targets[number]
            np.add.at(nats, targets.requests, losses.each.cpu().flatten().double().numpy()[targets.places])
            np.add.at(misses, targets.requests, ~losses.correct.cpu().flatten().numpy()[targets.places])
        ranks = range(self.trainer.world_size)
        nats, misses = np.sum([self.trainer.strategy.broadcast((nats, misses), src=rank) for rank in ranks], axis=0)
        if not np.isfinite(nats).all():
            raise MetalmError("The model's loss is not finite. Score it with the precision 32-true or bf16-mixed.")
        return Likelihoods(nats, misses == 0)

    def _predict(self, data: L.LightningDataModule) -> list[TokenLosses]:
        def make_readable(_: object, inputs: object, losses: TokenLosses) -> TokenLosses:
            return losses._replace(total=None, each=readable(losses.each), correct=readable(losses.correct).bool())  # type: ignore[arg-type]

        description = self.module.description
        try:
            with self.module.register_forward_hook(make_readable):
                outputs = self.trainer.predict(self.module, datamodule=data, return_predictions=True)
        except MisconfigurationException as error:
            raise MetalmError(f"This Trainer cannot score: {error}\nLeave `trainer` out, or use ddp.") from error
        finally:
            self.module.description = description
        return cast(list[TokenLosses], outputs or [])


@dataclasses.dataclass
class _Loader:
    """One rank's batches. It is no DataLoader, so that Lightning adds no sampler."""

    batches: list[PlannedBatch]
    requests: Sequence[Request]
    pad_id: int
    targets: dict[int, Targets]  # Of the batches made so far.

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[TokenBatch | BranchingBatch]:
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
        share = batches[trainer.global_rank :: trainer.world_size]
        self.loader = _Loader(share, self._requests, self._description.pad_id, {})
        return self.loader
