"""Frozen weights in 8 and 4 bits, and checkpoints that leave frozen weights out."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import metalm
from lightning_modules.models.quantized import quantized_layers
from lightning_modules.saving import export
from metalm import CausalLM, Export, MetalmError
from metalm.models import load_checkpoint
from tests import tiny, tiny_tasks
from tests.lightning_modules.runs import changed, small_data, weights_of
from tests.training import trainer

IDS = torch.tensor([[4, 5, 6, 7]])
MARKED = {"keys": ["source"], "prefix_end": "<end>", "special_tokens": ["<end>"]}
LORA = {"lora": {"rank": 2}, "learning_rate": 2e-2}
LEFT_OUT = [{"weights_dtype": "nf4"}, {"save_frozen_weights": False}]


@pytest.fixture(autouse=True)
def bitsandbytes_is_installed():
    from lightning_modules.models.loading import import_bitsandbytes

    if not import_bitsandbytes():
        pytest.skip("needs the quantize extra")


def logits(model):
    inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=IDS, **inputs).logits


def fit_and_save(module, data, steps=2):
    run = trainer(max_steps=steps, limit_val_batches=0)
    run.fit(module, data)
    run.save_checkpoint("run.ckpt")
    return module


@pytest.mark.parametrize(("dtype", "bits", "error"), [("int8", 8, 0.01), ("nf4", 4, 0.12)])
def test_each_layer_is_near_its_float_weight_in_a_fraction_of_the_bytes(tmp_path, dtype, bits, error):
    base = tiny_tasks.save_model(tmp_path / "t5", "text_to_text")
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    layers = quantized_layers(metalm.Seq2SeqLM(base, weights_dtype=dtype).model)
    # Three attentions of four matrices, and two feed-forward layers of two: `wo` too, which transformers would spare.
    assert len(layers) == 16
    for name, layer in layers.items():
        weight = plain.get_submodule(name).weight
        assert layer.weight.nbytes == weight.numel() * bits / 8
        assert 0 < (layer.restored() - weight).norm() / weight.norm() < error


@pytest.mark.parametrize("dtype", ["int8", "nf4"])
def test_the_adapters_get_the_gradients_of_the_same_weights_in_float32(gpt2, dtype):
    quantized = CausalLM(gpt2, weights_dtype=dtype, **LORA)
    data = small_data(tokenizer=gpt2)
    quantized.prepare(data.describe())
    quantized.export("restored")  # The adapters are still zero.
    reference = CausalLM("restored", **LORA)
    reference.prepare(data.describe())
    adapters = {name: torch.randn_like(weight) for name, weight in quantized.named_parameters() if "lora_" in name}
    gradients = []
    for module in (quantized, reference):
        module.load_state_dict(adapters, strict=False)
        module.model.eval()(IDS, labels=IDS).loss.backward()
        gradients.append({name: weight.grad for name, weight in module.named_parameters() if weight.requires_grad})
    assert gradients[0].keys() == adapters.keys()
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("task", "dtype"),
    [("causal_lm", "int8"), ("text_to_text", "nf4"), ("masked_lm", "nf4"), ("classification", "int8")],
)
def test_module_checkpoint_and_export_agree(tmp_path, gpt2, monkeypatch, task, dtype):
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    if task == "causal_lm":
        module = CausalLM(gpt2, weights_dtype=dtype, **LORA)
        data = small_data(metadata=MARKED)
    else:
        arguments = tiny_tasks.arguments(tmp_path, task)
        arguments["model"] |= LORA | {"weights_dtype": dtype}
        module, data = tiny_tasks.build(**arguments)
    module.offer_defaults(data)
    module.prepare(data.describe())
    before = weights_of(module)
    fit_and_save(module, data, steps=3)
    trained = {name for name, weight in module.named_parameters() if weight.requires_grad}
    assert changed(before, module) == trained
    reloaded = load_checkpoint("run.ckpt")
    reloaded.export("export")
    exported = getattr(transformers, module.auto_class).from_pretrained("export")
    assert exported.dtype == torch.float32
    assert len(list(Path("export").glob("*.safetensors"))) > 2
    assert torch.equal(logits(reloaded.model), logits(module.model))
    torch.testing.assert_close(logits(exported), logits(module.model), atol=1e-4, rtol=1e-4)
    assert "quantised" in Path("export/README.md").read_text()
    with pytest.raises(MetalmError, match="round their training away"):
        type(module)("export", weights_dtype=dtype)


@pytest.mark.parametrize("settings", LEFT_OUT)
def test_a_checkpoint_holds_only_what_trains_and_resumes_exactly(gpt2, settings):
    whole = CausalLM(gpt2, **LORA, **settings)
    saving = {"enable_checkpointing": True, "callbacks": [metalm.Checkpoints(every_n_steps=2)]}
    trainer(max_steps=4, limit_val_batches=0, **saving).fit(whole, small_data(metadata=MARKED))
    (middle,) = Path().glob("**/step*2.ckpt")
    saved = torch.load(middle, weights_only=True)["state_dict"]
    assert saved.keys() == {name for name, weight in whole.state_dict(keep_vars=True).items() if weight.requires_grad}
    resumed = CausalLM(gpt2, **LORA, **settings)
    trainer(max_steps=4, limit_val_batches=0).fit(resumed, small_data(metadata=MARKED), ckpt_path=middle)
    assert not changed(weights_of(whole), resumed)


@pytest.mark.parametrize("settings", LEFT_OUT)
def test_such_a_checkpoint_finds_its_base_and_refuses_another(gpt2, tmp_path, monkeypatch, settings):
    shutil.copytree(gpt2, "base")
    module = fit_and_save(CausalLM("base", **LORA, **settings), small_data())
    path = os.path.abspath("run.ckpt")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert torch.equal(logits(load_checkpoint(path).model), logits(module.model))
    os.rename("../base", "moved")
    with pytest.raises(MetalmError, match=r"only what was trained.*name_or_path"):
        load_checkpoint(path)
    assert torch.equal(logits(load_checkpoint(path, name_or_path="moved").model), logits(module.model))
    other = transformers.AutoModelForCausalLM.from_pretrained("moved")
    other.transformer.h[1].mlp.c_fc.weight.data *= 2
    other.save_pretrained("other")
    with pytest.raises(MetalmError, match="other weights"):
        load_checkpoint(path, name_or_path="other")


def test_what_cannot_be_honoured_is_refused_before_training(gpt2):
    def fit(module, **settings):
        trainer(max_steps=1, **settings).fit(module, small_data())

    with pytest.raises(MetalmError, match=r"frozen\. Set model\.lora"):
        fit(CausalLM(gpt2, weights_dtype="int8"))
    with pytest.raises(MetalmError, match="would cast the scales"):
        fit(CausalLM(gpt2, weights_dtype="int8", **LORA), precision="bf16-true")
    with pytest.raises(MetalmError, match="trained on quantised weights"):
        fit(CausalLM(gpt2, weights_dtype="int8", **LORA), callbacks=[Export("adapters", adapters=True)])
    with pytest.raises(MetalmError, match="needs a pretrained model"):
        CausalLM(config={"model_type": "gpt2"} | tiny.CONFIGS["gpt2"], weights_dtype="nf4")
    with pytest.raises(MetalmError, match="needs a pretrained model"):
        CausalLM(transformers.AutoModelForCausalLM.from_pretrained(gpt2), save_frozen_weights=False, **LORA)
    with pytest.raises(MetalmError, match="is for LoRA"):
        CausalLM(gpt2, save_frozen_weights=False)
    fit_and_save(CausalLM(gpt2), small_data(), steps=1)
    with pytest.raises(MetalmError, match="holds the whole model"):
        load_checkpoint("run.ckpt", weights_dtype="nf4")
