"""Conversations keep fixed shapes."""

import metalm
from tests import tiny_chat
from tests.xla.harness import assert_fixed_shapes, assert_same_losses, fit_on_both


def test_conversations_keep_their_shapes_and_match_the_cpu(tmp_path):
    folder = tiny_chat.save_model(tmp_path)

    def build():
        records = tiny_chat.conversations(30, max_rounds=2)
        metadata = {"keys": ["source"], "probability": 0.5}
        data = metalm.ChatDataModule(records[4:], records[:4], seq_len=128, batch_size=2, metadata=metadata)
        return metalm.CausalLM(folder, learning_rate=1e-3), data

    run, reference = fit_on_both(build, max_steps=8, accumulate_grad_batches=2, log_every_n_steps=4)
    assert_fixed_shapes(run)
    assert_same_losses(run, reference)
