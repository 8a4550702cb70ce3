"""LongRoPE gives a long input other frequencies than a short one, and a packed row holds both."""

import pytest
import torch
import transformers

from metalm import CausalLM
from tests import tiny
from tests.conformance import references
from tests.conformance.architectures import ARCHITECTURES
from tests.lightning_modules.runs import small_data


@pytest.mark.parametrize("rows", ["packed", "longest"])
def test_a_short_chunks_loss_does_not_depend_on_a_long_one_in_its_batch(tmp_path, rows):
    config = next(each.config for each in ARCHITECTURES if each.model_type == "phi3")
    base = tiny.save_causal_lm(tmp_path / "base", "phi3", **config)
    data = small_data(validation=[{"text": " the ferry left" * count} for count in (2, 9)], tokenizer=base, rows=rows)
    batch = next(iter(data.val_dataloader()))
    assert sorted(batch.info.lengths > config["original_max_position_embeddings"]) == [False, True]
    module = CausalLM(base)
    module.prepare(data.describe())
    expected = references.summed_loss(transformers.AutoModelForCausalLM.from_pretrained(base), "causal_lm", batch)
    torch.testing.assert_close(module(batch).total, expected)
