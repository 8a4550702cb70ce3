import lightning
import pytest
import torch
from safetensors.torch import load_file

import metalm
from tests import tiny
from tests.xla import harness
from tests.xla.causal import LONG_RUN, causal
from tests.xla.harness import QUIET, Probe, fit, fit_on_both
from tests.xla.plain import is_tied


class Contents(lightning.Callback):
    """What the batches held, to show that a run met the cases it is meant to cover."""

    def __init__(self):
        self.empty_rows, self.has_metadata = [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        info = batch.info
        self.empty_rows.append(int((info.row_lengths == 0).sum()))
        # Beside its text, a chunk without metadata has a BOS and at most an EOS.
        self.has_metadata.append(info.positions - info.padding - info.text_tokens > 2 * len(info.lengths))


@pytest.mark.parametrize("rows", ["packed", "buckets"])
def test_fifty_steps_compile_only_while_warming_up_and_match_the_cpu(gpt2, rows):
    contents = Contents()
    run, reference = fit_on_both(causal(gpt2, rows), callbacks=[contents], **LONG_RUN)
    assert run.trainer.global_step == 50 and len(run.validations) >= 2
    assert any(contents.empty_rows)
    assert any(contents.has_metadata[70:80]) and not any(contents.has_metadata[80:])
    assert len({batch.shape for batch in run.training}) == (2 if rows == "buckets" else 1)
    harness.assert_fixed_shapes(run)
    harness.assert_same_losses(run, reference)
    assert run.validations[-1]["val/tokens"] == reference.validations[-1]["val/tokens"]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"activation_checkpointing": True, "lora": metalm.Lora(rank=2)}),
        ("gemma2", {"optimizer": "adafactor"}),
        ("llama", {"optimizer": "muon"}),
        ("gpt_neox", {"loss": "full"}),
    ],
)
def test_other_models_and_settings_keep_fixed_shapes(tmp_path, model_type, settings):
    folder = tiny.save_causal_lm(tmp_path / "model", model_type)
    run, reference = fit_on_both(causal(folder, **settings), max_steps=6, log_every_n_steps=4)
    harness.assert_fixed_shapes(run)
    harness.assert_same_losses(run, reference)


def test_the_progress_bar_dropout_and_a_sanity_check_add_no_reads_or_graphs(gpt2):
    build = causal(gpt2, config={"resid_pdrop": 0.1})
    settings = {"enable_progress_bar": True, "num_sanity_val_steps": 2, "log_every_n_steps": 4}
    harness.assert_fixed_shapes(fit(build, metalm.Trainer, max_steps=9, **settings))


def test_bf16_mixed_keeps_weights_and_metric_sums_in_fp32(gpt2):
    probe = Probe(lambda _, module: {each.dtype for each in [*module.parameters(), module.scoreboard["train"].sums]})
    settings = {"max_steps": 4, "val_check_interval": 4}
    run = fit(causal(gpt2), metalm.Trainer, precision="bf16-mixed", callbacks=[probe], **settings)
    reference = fit(causal(gpt2), metalm.Trainer, "cpu", **settings)
    assert probe.seen == {torch.float32}
    # Past 256, where bfloat16 stops counting in ones.
    assert run.validations[0]["val/tokens"] == reference.validations[0]["val/tokens"] > 300
    harness.assert_same_losses(run, reference, tolerance=0.01)


def test_weights_stay_tied_through_a_second_fit_a_checkpoint_and_an_export(gpt2):
    from transformers import AutoModelForCausalLM

    module, data = causal(gpt2, cooldown=0)()
    save = Probe(lambda trainer, _: trainer.save_checkpoint("last.ckpt"))
    for callbacks in ([], [save, metalm.Export("export")]):
        metalm.Trainer(accelerator="xla", max_steps=2, callbacks=callbacks, **QUIET).fit(module, data)
    harness.load_portable("last.ckpt")
    loaded, exported = metalm.CausalLM.load_from_checkpoint("last.ckpt"), AutoModelForCausalLM.from_pretrained("export")
    assert is_tied(module) and is_tied(loaded)
    assert exported.lm_head.weight is exported.transformer.wte.weight
    torch.testing.assert_close(loaded.model.state_dict(), module.model.state_dict())
    torch.testing.assert_close(exported.state_dict(), module.model.state_dict())


def test_a_checkpoint_from_xla_resumes_on_the_cpu_and_back(gpt2):
    def stop_at(step):
        return lightning.pytorch.callbacks.LambdaCallback(
            on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step == step)
        )

    losses, path = [], None
    for accelerator, step in (("xla", 2), ("cpu", 4), ("xla", 6)):
        settings = {"max_steps": 6, "limit_val_batches": 0, "callbacks": [stop_at(step)], "ckpt_path": path}
        run = fit(causal(gpt2), metalm.Trainer, accelerator, **settings)
        run.trainer.save_checkpoint(path := f"{step}.ckpt")
        losses += run.losses
    assert losses == pytest.approx(fit(causal(gpt2), metalm.Trainer, "cpu", max_steps=6).losses, abs=1e-4)


def test_the_trainer_adds_the_report():
    assert any(isinstance(callback, metalm.XLAReport) for callback in metalm.Trainer(accelerator="xla").callbacks)


@pytest.mark.parametrize(
    ("settings", "remedy"), [({"rows": "longest"}, "packed or buckets"), ({"compile": True}, "compile=false")]
)
def test_settings_that_xla_cannot_honour_are_refused(gpt2, settings, remedy):
    with pytest.raises(metalm.MetalmError, match=remedy):
        fit(causal(gpt2, **settings), metalm.Trainer, max_steps=1)


def test_new_tokens_under_lora_keep_fixed_shapes_and_reach_the_export(gpt2):
    def build():
        module, data = causal(gpt2, lora=metalm.Lora(rank=2), cooldown=0)()
        data.metadata = {"keys": ["title"], "prefix_end": "<go>", "special_tokens": ["<go>"]}
        return module, data

    run, reference = fit_on_both(build, max_steps=6, log_every_n_steps=4)
    harness.assert_fixed_shapes(run)
    harness.assert_same_losses(run, reference)
    for name, each in (("xla", run), ("cpu", reference)):
        each.trainer.lightning_module.export(name)
    torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in ("xla", "cpu")), atol=2e-4, rtol=0)
