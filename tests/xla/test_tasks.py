"""Fixed shapes and one gradient, for masked LM, text to text and classification."""

from functools import partial

import pytest
import torch

import metalm
from metalm.predictions import predict
from tests import tiny_tasks
from tests.xla.harness import (
    QUIET,
    assert_fixed_shapes,
    assert_same_losses,
    counters,
    fit,
    fit_on_both,
)

CASES = {
    "masked_lm": ("masked_lm", {}),
    "text_to_text": ("text_to_text", {"buckets": 1, "seq_len": 16}),
    "classification": ("classification", {"pair_field": "other"}),
    "several labels": ("classification", {"label_field": "tags", "multi_label": True}),
    "regression": ("classification", {"label_field": "score", "regression": True, "rows": "buckets", "buckets": 2}),
}


@pytest.mark.parametrize("case", list(CASES))
def test_accumulated_steps_keep_their_shapes_and_equal_large_batches_on_the_cpu(tmp_path, case):
    task, data = CASES[case]
    small, large = (tiny_tasks.arguments(tmp_path, task, batch_size=size, **data) for size in (1, 2))
    settings = {"max_steps": 8, "val_check_interval": 8, "check_val_every_n_epoch": None, "log_every_n_steps": 4}
    run, reference = fit_on_both(partial(tiny_tasks.build, **small), accumulate_grad_batches=2, **settings)
    assert_fixed_shapes(run)
    assert_same_losses(run, reference, tolerance=1e-3)
    last, expected = ({name: float(value) for name, value in r.validations[-1].items()} for r in (run, reference))
    assert last == pytest.approx(expected, rel=1e-3, abs=1e-3)
    whole = fit(partial(tiny_tasks.build, **large), metalm.Trainer, "cpu", max_steps=8, limit_val_batches=0)
    weights = (tiny_tasks.comparable(each.module.state_dict()) for each in (run, whole))
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "larger"), [("t5", {"initializer_factor": 4.0}), ("bart", {})])
def test_generation_compiles_nothing_for_each_token(tmp_path, model_type, larger):
    folder = tiny_tasks.save_model(tmp_path, "text_to_text", model_type, **larger)

    def outputs(accelerator):
        data = metalm.TextToTextDataModule(
            test=tiny_tasks.examples(6), seq_len=32, target_len=24, batch_size=2, rows="max_length"
        )
        return predict(metalm.Seq2SeqLM(folder), data, metalm.Trainer(accelerator=accelerator, devices=1, **QUIET))

    before, expected = counters(), outputs("cpu")
    assert any(output["text"] for output in expected)
    assert outputs("xla") == expected
    # Three batches of at least eight tokens each.
    assert counters()[0] - before[0] < 8
    assert counters()[2] == before[2]
