import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForMaskedLM, pipeline

from datamodules.batches import IGNORE, Kind
from metalm import MaskedLM, MaskedLMDataModule, MetadataConfig, MetalmError
from metalm.predictions import predict
from tests import tiny, tiny_tasks
from tests.batches import epoch_batches
from tests.training import trainer

ROBERTA = tiny_tasks.tokenizer("roberta")


def data_module(rows=None, **settings):
    rows = rows or tiny.records(12)
    return MaskedLMDataModule(rows, rows, **{"tokenizer": ROBERTA, "seq_len": 64, "batch_size": 2} | settings)


def hidden(loader):
    """(chunk, place among its text tokens) -> (the true token, the token shown)"""
    found = {}
    for batch in loader:
        sizes = batch.segment_ids.amax(dim=1)
        for row, slot in batch.scored.nonzero().tolist():
            segment, column = batch.scored_segments[row, slot], batch.columns[row, slot]
            text = ((batch.segment_ids[row] == segment) & (batch.kinds[row] == Kind.TEXT)).nonzero()[:, 0]
            assert text[batch.scored_positions[row, slot]] == column
            place = int(batch.info.examples[sizes[:row].sum() + segment - 1]), int(batch.scored_positions[row, slot])
            found[place] = int(batch.labels[row, slot]), int(batch.input_ids[row, column])
    return found


def test_15_percent_are_hidden_as_80_10_10():
    rows = tiny.records(700)
    pairs = np.array(list(hidden(data_module(rows, batch_size=32).val_dataloader()).values()))
    total = sum(len(ROBERTA(row["text"], add_special_tokens=False)["input_ids"]) for row in rows)
    assert len(pairs) / total == pytest.approx(0.15, abs=0.002)
    masked, same = pairs[:, 1] == ROBERTA.mask_token_id, pairs[:, 0] == pairs[:, 1]
    assert (masked.mean(), same.mean()) == pytest.approx((0.8, 0.1), abs=0.02)
    assert not np.isin(pairs[~masked], ROBERTA.all_special_ids).any()


def test_masks_are_new_each_epoch_and_fixed_for_validation_however_it_is_batched():
    data = data_module()
    assert hidden(epoch_batches(data, 0)).keys() != hidden(epoch_batches(data, 1)).keys()
    assert hidden(data.val_dataloader()) == hidden(data_module(rows=None, batch_size=5).val_dataloader())


def test_masks_are_the_same_under_every_condition():
    conditions = [MetadataConfig(keys=["title"], condition=name) for name in ("real", "absent", "noise", "shuffled")]
    real, *others = (hidden(data_module(metadata=config).val_dataloader()) for config in conditions)
    assert others == [real] * 3


def test_the_unknown_token_is_never_hidden():
    bert = tiny_tasks.tokenizer("bert")
    data = data_module([{"text": "salt 🌊 ferry"}], tokenizer=bert, mask_probability=1, add_characters=False)
    found = hidden(data.val_dataloader())
    assert set(found) == {(0, 0), (0, 2)}


def test_whole_words_are_hidden_together():
    # Each word is three pieces.
    data = data_module([{"text": "xyz " * 20}] * 5, tokenizer=tiny_tasks.tokenizer("bert"), whole_words=True)
    found = set(hidden(data.val_dataloader()))
    assert len(found) == 5 * 9
    assert found == {(chunk, place // 3 * 3 + piece) for chunk, place in found for piece in range(3)}


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.sampled_from([0.15, 0.5, 1.0]), st.booleans())
def test_the_slots_hold_every_mask_and_the_step_counts_them(lengths, share, whole_words):
    data = data_module(
        [{"text": "x" * n} for n in lengths], seq_len=32, mask_probability=share, whole_words=whole_words
    )
    batches = list(data.train_dataloader())
    assert len({batch.labels.shape for batch in batches}) == 1
    assert all(batch.step_targets == batch.scored.sum() == (batch.labels != IGNORE).sum() for batch in batches)


def test_the_head_sees_a_small_share_of_a_row():
    batch = data_module([{"text": "salt marsh " * 400}], seq_len=128).val_dataloader()[0]
    assert batch.labels.shape == (2, 24)


@pytest.mark.parametrize("model_type", ["roberta", "bert", "distilbert"])
def test_packed_losses_equal_transformers_for_each_chunk_alone(tmp_path, model_type):
    folder = tiny_tasks.save_model(tmp_path, "masked_lm", model_type)
    data = data_module(tokenizer=folder, metadata=MetadataConfig(keys=["source"]), add_characters=False)
    plain, loss, right, count = AutoModelForMaskedLM.from_pretrained(folder), 0.0, 0, 0
    assert any(batch.segment_ids.max() > 1 for batch in data.val_dataloader())
    for batch in data.val_dataloader():
        for row, segments in enumerate(batch.segment_ids):
            labels, used = torch.full_like(segments, IGNORE), batch.scored[row]
            labels[batch.columns[row, used]] = batch.labels[row, used]
            for inside in (segments == segment for segment in batch.scored_segments[row, used].unique()):
                output = plain(batch.input_ids[row, inside][None], labels=labels[inside][None])
                targets = int((labels[inside] != IGNORE).sum())
                loss, count = loss + output.loss.item() * targets, count + targets
                right += int((output.logits[0].argmax(dim=1) == labels[inside]).sum())
    expected = {"loss": loss / count, "perplexity": math.exp(loss / count), "accuracy": right / count, "tokens": count}
    model = MaskedLM(folder)
    assert trainer().validate(model, data, verbose=False)[0] == pytest.approx(
        {f"val/{name}": value for name, value in expected.items()}, rel=1e-4
    )
    assert model._loss.is_chunked


def test_excluded_tokens_leave_the_softmax(tmp_path):
    model, data = MaskedLM(tiny_tasks.save_model(tmp_path, "masked_lm")), data_module()
    model.prepare(data.describe())
    batch = data.val_dataloader()[0]
    whole, fewer = model(batch).each, model(batch, excluded=(0, 1, 2)).each
    assert whole.shape == batch.labels.shape
    assert torch.equal(fewer < whole, batch.scored)


@pytest.mark.parametrize("model_type", ["roberta", "bert"])
def test_predict_fills_the_masks_that_a_text_spells(tmp_path, model_type):
    folder = tiny_tasks.save_model(tmp_path, "masked_lm", model_type)
    fill = pipeline("fill-mask", folder, top_k=1)
    mask = fill.tokenizer.mask_token
    texts = [f"the {mask} left {mask}", "no gulls", "", f"{mask}" + " salt" * 40 + f" {mask}"]
    data = MaskedLMDataModule(test=[{"text": text} for text in texts], seq_len=32)
    two, none, empty, long = predict(MaskedLM(folder), data, trainer())
    expected = [best for [best] in fill(texts[0])]
    assert two["tokens"] == [best["token_str"].strip() for best in expected]
    assert two["probabilities"] == pytest.approx([best["score"] for best in expected], rel=1e-4)
    assert (none["tokens"], empty, len(long["tokens"])) == ([], {"skipped": True}, 2)


def test_a_tokenizer_without_a_mask_token_is_refused():
    with pytest.raises(MetalmError, match="no mask token"):
        data_module(tokenizer=tiny.tokenizer()).setup()
