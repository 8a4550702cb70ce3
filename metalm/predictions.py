"""One output for each input, in input order, however the inputs were batched and shared out."""

from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.errors import MetalmError
from datamodules.modules.base import DataModule
from lightning_modules.base import TaskModule
from lightning_modules.causal_lm import CausalLM
from metalm.models import stored_description
from metalm.trainer import scoring_trainer

NO_PREDICTIONS = "A causal language model continues a prompt, and predicts no answer. Use metalm generate."


def predict(model: TaskModule, data: DataModule, trainer: L.Trainer | None = None) -> list[dict[str, Any]]:
    """The model's output for each record of `data`'s test source. Every rank gets the whole list.

    A record that was skipped, as bad, too long or empty, has `{"skipped": True}`.

    Example:
        ```python
        model = metalm.Seq2SeqLM("google-t5/t5-small")
        outputs = metalm.predict(model, metalm.TextToTextDataModule(test="pairs.tsv", target_len=8))
        print(outputs[0]["text"])
        ```
    """
    if isinstance(model, CausalLM):
        raise MetalmError(NO_PREDICTIONS)
    _warn_of_other_keys(model, data)
    trainer = trainer or scoring_trainer(model)
    batches: Any = trainer.predict(model, datamodule=data, return_predictions=True)
    own = {example: output for batch in batches for example, output in batch.items()}
    outputs: dict[int, dict[str, Any]] = {}
    for rank in range(trainer.world_size):
        outputs |= trainer.strategy.broadcast(own, src=rank)

    split = data.prediction_split()
    documents = split.documents()
    document_of_example = documents.number.searchsorted(split.table[:]["number"])
    records = documents.record[document_of_example].tolist()
    if len(outputs) < len(records):
        raise MetalmError(
            "Some inputs were not predicted. Remove trainer.limit_predict_batches, or set data.max_documents."
        )
    by_record: dict[int, dict[str, Any]] = {}
    for example, record in enumerate(records):
        # Only a masked LM has several chunks for a record, and its outputs are lists.
        earlier = by_record.get(record)
        output = outputs[example]
        by_record[record] = output if earlier is None else {name: earlier[name] + output[name] for name in output}
    return [by_record.get(record) or {"skipped": True} for record in range(split.record_count)]


def _warn_of_other_keys(model: TaskModule, data: DataModule) -> None:
    """Leaving metadata out is a fair thing to try, and an easy thing to do by mistake."""
    stored = stored_description(model)
    if not stored:
        return
    keys = stored["metadata"]["keys"]
    if keys != data.metadata.keys:
        rank_zero_warn(
            f"The model was trained with the metadata {keys}, and data.metadata.keys is {data.metadata.keys}."
        )
