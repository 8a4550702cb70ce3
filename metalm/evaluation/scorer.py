"""A causal model, with the tokenizer and the metadata format that it was trained with."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import lightning as L
import numpy as np

from datamodules.errors import MetalmError, RecordError, require_at_least
from datamodules.metadata.config import MetadataConfig, trained_format
from datamodules.metadata.document import read_document
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.causal import MetadataDataModule
from datamodules.tasks.prompts import opening_tokens
from lightning_modules.causal_lm import CausalLM
from metalm.evaluation.running import Likelihoods, likelihoods
from metalm.evaluation.trees import Request
from metalm.models import open_model, stored_description
from metalm.trainer import scoring_trainer

BATCH_TOKENS = 2048
_LONGEST_DEFAULT = 2048


class Scorer:
    """Scores token sequences that begin as training chunks do, with an opening: BOS and the metadata prefix.

    Args:
        keys: The metadata keys for a model that metalm did not train, which gets the default format.
        seq_len: The longest input. By default that of training, or else the model's positions up to 2,048.
    """

    def __init__(
        self,
        model: CausalLM | str | Path,
        keys: Iterable[str] = (),
        *,
        seq_len: int | None = None,
        batch_tokens: int = BATCH_TOKENS,
        trainer: L.Trainer | None = None,
    ) -> None:
        require_at_least("batch_tokens", batch_tokens, 1)
        self.module = cast(CausalLM, open_model(model, "causal_lm"))
        self.module.require_trained()
        stored = stored_description(self.module)
        if not stored:
            stored = {"metadata": {"keys": list(keys)}, "seq_len": self._default_seq_len()}
        self.seq_len: int = stored["seq_len"] if seq_len is None else seq_len
        require_at_least("seq_len", self.seq_len, 4)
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
        self.batch_tokens = batch_tokens
        self.trainer = trainer or scoring_trainer(self.module)
        self._openings: dict[str, np.ndarray] = {}

    def _default_seq_len(self) -> int:
        config = self.module.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return min(positions, _LONGEST_DEFAULT) if positions and positions > 0 else _LONGEST_DEFAULT

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self.vocabulary.encode(texts)]

    def own_values(self, record: Mapping[str, Any], place: str, text: str = "") -> dict[str, Any]:
        """The values that a record has for the keys of the model's prefix."""
        try:
            values = read_document(record, text, self.config).values
        except RecordError as error:
            raise MetalmError(f"{place}: {error}\nFix the record, or give the metadata to use.") from None
        return {key: value for key, value in values.items() if key not in self.config.suffix_keys}

    def own_opening(self, record: Mapping[str, Any], place: str) -> np.ndarray:
        """BOS and the prefix that training would give this record."""
        values = self.own_values(record, place)
        try:
            return self._opening(values, self.as_trained)
        except MetalmError as error:
            raise MetalmError(f"{place}: {error}") from None

    def opening(self, values: Mapping[str, Any]) -> np.ndarray:
        """BOS and the prefix."""
        if not isinstance(values, Mapping):
            raise MetalmError(f"metadata is {values!r}. Give values by key, as in {{url: example.org}}, or {{}}.")
        return self._opening(values, self.config) if values else np.array([self.vocabulary.bos_id], np.int32)

    def _opening(self, values: Mapping[str, Any], config: MetadataConfig) -> np.ndarray:
        name = json.dumps([dict(values), config is self.config], default=str)
        if name not in self._openings:
            self._openings[name] = np.array(opening_tokens(values, (), self.vocabulary, config, self.seq_len), np.int32)
        return self._openings[name]

    def request(self, opening: np.ndarray, text: np.ndarray, targets: int) -> Request:
        """Score the text's last `targets` tokens. A text that is too long loses its start, and keeps the opening."""
        # The last token is a label and no input.
        budget = self.seq_len + 1 - len(opening)
        if targets > budget:
            raise RecordError(f"the answer has {targets} tokens, and seq_len {self.seq_len} leaves {budget}.")
        tokens = np.concatenate([opening, text[-budget:]])
        return Request(tokens, len(tokens) - targets)

    def likelihoods(self, requests: Sequence[Request]) -> Likelihoods:
        if not requests:
            return Likelihoods(np.zeros(0), np.zeros(0, bool))
        return likelihoods(self.module, self._description, requests, self.trainer, self.batch_tokens)
