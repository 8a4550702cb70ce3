from functools import partial

import pytest
import torch

import metalm
from callbacks.checkpointing.writers import AtomicCheckpointIO
from lightning_modules.saving import archive
from tests.faults import runs
from tests.xla.harness import Run, counters, late_compilations, load_portable


def test_a_named_run_resumes_exactly_and_saving_compiles_nothing_late(monkeypatch):
    monkeypatch.setattr(archive, "_PIECE_BYTES", 4096)  # So that the tiny embedding is sliced, as a real one is.
    fit = partial(runs.fit, accelerator="xla", max_steps=9, log_every_n_steps=100)
    expected = fit(run := Run(), metalm.XLAReport("fail"), metalm.Checkpoints(every_n_steps=1), run_name="unbroken")
    assert late_compilations(run) == []
    with pytest.raises(SystemExit):
        fit(runs.At(3, runs.terminate))
    runs.assert_same_weights(fit(), expected)
    weights = load_portable("runs/run/checkpoints/step-00000009.ckpt")["state_dict"]
    runs.assert_same_weights(weights, expected)
    assert weights["model.lm_head.weight"].data_ptr() == weights["model.transformer.wte.weight"].data_ptr()


def test_a_large_tensor_comes_to_the_host_in_pieces_through_one_graph(monkeypatch):
    import torch_xla

    monkeypatch.setattr(archive, "_PIECE_BYTES", 1000)
    expected = torch.arange(101 * 25.0).view(101, 25)
    state = {"large": expected.to(torch_xla.device())}
    torch_xla.sync()
    before = counters()
    AtomicCheckpointIO().save_checkpoint(state, "state.ckpt")
    compilations, reads, _ = counters()
    assert (compilations - before[0], reads - before[1]) == (1, 11)  # 10,100 bytes.
    assert torch.equal(load_portable("state.ckpt")["large"], expected)


def test_a_loss_that_is_not_finite_is_found_at_the_save_and_not_read_before():
    def poison(trainer):
        bias = trainer.lightning_module.model.transformer.ln_f.bias
        with torch.no_grad():
            bias.mul_(float("nan"))

    with pytest.raises(metalm.MetalmError, match="not finite at step 3,"):
        saver = metalm.Checkpoints(every_n_steps=2)
        runs.fit(run := Run(), runs.At(3, poison), saver, accelerator="xla", max_steps=9, log_every_n_steps=100)
    assert run.training[-1].step == 3
    assert [batch.reads for batch in run.training if batch.step == 2] == [0, 0]
    assert runs.saved() == ["step-00000002.ckpt"]
