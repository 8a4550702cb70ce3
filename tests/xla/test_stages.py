import pytest

import metalm
from tests.xla import harness
from tests.xla.harness import fit_on_both, prose


@pytest.mark.parametrize("rows", ["packed", "buckets"])
def test_a_new_stage_compiles_nothing_and_matches_the_cpu(gpt2, rows):
    def build():
        records = prose(40)
        data = metalm.MetadataDataModule(
            mixture={"a": {"source": records[:20], "weight": 2}, "b": {"source": records[20:32]}},
            stages=[{"share": 0.6}, {"share": 0.4, "weights": {"b": 1}, "metadata": {"keys": ["source"]}}],
            validation={"c": records[32:36], "d": records[36:]},
            metadata={"keys": ["title"]},
            seq_len=64,
            batch_size=2,
            rows=rows,
            buckets=2,
        )
        return metalm.CausalLM(gpt2, learning_rate=1e-3), data

    run, reference = fit_on_both(build, max_tokens=3000, log_every_n_steps=7, logger=True, val_check_interval=15)
    harness.assert_fixed_shapes(run)
    harness.assert_same_losses(run, reference)
    assert float(run.validations[-1]["val/d/loss"]) == pytest.approx(float(reference.validations[-1]["val/d/loss"]))
