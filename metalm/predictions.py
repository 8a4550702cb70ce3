"""One output for each input, in input order, however the inputs were batched and shared out."""

import os
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_info

from datamodules.base import DataModule
from datamodules.errors import MetalmError
from lightning_modules.base import TaskModule
from lightning_modules.causal_lm import CausalLM
from metalm.models import data_module_class, open_model, stored_description
from metalm.trainer import scoring_trainer

NO_PREDICTIONS = "A causal language model continues a prompt, and predicts no answer. Use metalm generate."


def predict(model: TaskModule | str | Path, data: Any, trainer: L.Trainer | None = None) -> list[dict[str, Any]]:
    """The model's output for each input. Every rank gets the whole list.

    Templates, fields, lengths and metadata are those that the model was trained with, unless a data module sets them.
    A record that was skipped, as bad, too long or empty, has `{"skipped": True}`.

    Example:
        ```python
        model = metalm.Seq2SeqLM("google-t5/t5-small")
        outputs = metalm.predict(model, ["translate English to German: A dog runs."])
        print(outputs[0]["text"])
        ```

    Args:
        model: A module, a checkpoint or an export.
        data: A list of texts or of records; files or another source; or a data module, whose `test` source is used.
        trainer: Chooses the device and the precision. By default, as the model last ran.
    """
    model = open_model(model)
    if isinstance(model, CausalLM):
        raise MetalmError(NO_PREDICTIONS)
    stored_description(model)  # Refuses a model whose custom formats are not registered.
    if isinstance(data, list | tuple) and not data:
        return []
    if not isinstance(data, DataModule):
        is_list = isinstance(data, list | tuple)
        has_texts = is_list and not all(isinstance(each, str) and os.path.isfile(each) for each in data)
        inputs = [{"text": each} if isinstance(each, str) else each for each in data] if has_texts else data
        data = data_module_class(model.task)(test=inputs)
    trainer = trainer or scoring_trainer(model)
    batches: Any = trainer.predict(model, datamodule=data, return_predictions=True)
    on_this_rank = {example: output for batch in batches for example, output in batch.items()}
    outputs: dict[int, dict[str, Any]] = {}
    for rank in range(trainer.world_size):
        outputs |= trainer.strategy.broadcast(on_this_rank, src=rank)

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
    truncated = sum("truncated" in output for output in by_record.values())
    if truncated:
        rank_zero_info(f"{truncated:,} outputs are marked as truncated. For longer ones, raise data.target_len.")
    return [by_record.get(record) or {"skipped": True} for record in range(split.record_count)]
