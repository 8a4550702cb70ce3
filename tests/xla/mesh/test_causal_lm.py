import pytest
import torch

import metalm
from tests.xla import harness
from tests.xla.causal import LONG_RUN, causal
from tests.xla.harness import fit_on_both


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_fifty_steps_on_two_devices_keep_fixed_shapes_and_match_one_cpu(gpt2, strategy, monkeypatch):
    from transformers import AutoModelForCausalLM

    # Small enough that each device's tokens take two blocks.
    monkeypatch.setattr("lightning_modules.loss.BLOCK_ELSEWHERE", 80 * 384)
    run, reference = fit_on_both(causal(gpt2), 2, strategy, callbacks=[metalm.Export("export")], **LONG_RUN)
    assert run.training[0].shape[0] == (4, 64)
    harness.assert_fixed_shapes(run)
    harness.assert_same_losses(run, reference)
    assert run.validations[-1]["val/tokens"] == reference.validations[-1]["val/tokens"]
    exported = AutoModelForCausalLM.from_pretrained("export")
    torch.testing.assert_close(exported.state_dict(), run.module.model.state_dict())


def test_muon_on_sharded_weights_keeps_fixed_shapes_and_matches_one_cpu(gpt2):
    run, reference = fit_on_both(causal(gpt2, optimizer="muon"), 2, "fsdp", max_steps=6, log_every_n_steps=4)
    harness.assert_fixed_shapes(run)
    harness.assert_same_losses(run, reference)


def test_a_comparison_after_a_fit_uses_the_mesh_and_compiles_no_more_for_more_batches(gpt2):
    run = harness.fit(causal(gpt2, cooldown=0), metalm.Trainer, devices=2, max_steps=2)
    metadata, compiled = metalm.MetadataConfig(keys=["title"]), []
    for documents in (12, 12, 40):
        data = metalm.MetadataDataModule(
            validation=harness.prose(documents), seq_len=64, batch_size=2, metadata=metadata
        )
        before = harness.counters()[0]
        on_xla = metalm.compare(run.module, data).data["conditions"]
        compiled.append(harness.counters()[0] - before)
    assert compiled[2] <= compiled[1]
    on_cpu = metalm.compare(run.module, data, trainer=metalm.Trainer(accelerator="cpu", **harness.QUIET)).data
    for name, figures in on_cpu["conditions"].items():
        assert on_xla[name]["loss"] == pytest.approx(figures["loss"], abs=1e-4)
