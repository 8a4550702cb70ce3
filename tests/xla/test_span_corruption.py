"""Span corruption keeps fixed shapes."""

import metalm
from tests import tiny_tasks
from tests.xla.harness import assert_fixed_shapes, assert_same_losses, fit_on_both


def test_new_spans_keep_their_shapes_and_match_the_cpu(tmp_path):
    folder = tiny_tasks.save_t5_with_sentinels(tmp_path)

    def build():
        records = tiny_tasks.examples(20, max_words=60)
        metadata = {"keys": ["source"], "probability": 0.5}
        shape = {"seq_len": 40, "batch_size": 2, "buckets": 1}
        data = metalm.SpanCorruptionDataModule(records[4:], records[:4], metadata=metadata, **shape)
        return metalm.Seq2SeqLM(folder, learning_rate=1e-3), data

    run, reference = fit_on_both(build, max_steps=8, accumulate_grad_batches=2, log_every_n_steps=4)
    assert_fixed_shapes(run)
    assert_same_losses(run, reference, tolerance=1e-3)
