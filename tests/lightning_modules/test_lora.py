"""What trains under LoRA, in which type, and that it all reaches the export."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from metalm import CausalLM, Export, MetalmError, Seq2SeqLM, SequenceClassifier
from metalm.cli.main import main
from tests import tiny, tiny_tasks
from tests.lightning_modules.runs import changed, small_data, weights_of
from tests.training import trainer

IDS = torch.tensor([[4, 5, 6, 7]])
KNOWN = len(tiny.tokenizer())
EXPERTS = tiny.CONFIGS["llama"] | {"num_local_experts": 2, "num_experts_per_tok": 2}


def marked(*markers):
    return small_data(metadata={"keys": ["source"], "prefix_end": "".join(markers), "special_tokens": list(markers)})


def fitted(folder, data=None, steps=2, **settings):
    module = CausalLM(folder, **{"lora": {"rank": 2}, "learning_rate": 2e-2} | settings)
    trainer(max_steps=steps, limit_val_batches=0).fit(module, data or small_data())
    return module


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def changed_in_export(module, base):
    module.export("export")
    torch.testing.assert_close(plain("export")(IDS).logits, module.model.eval()(IDS).logits)
    before = plain(base).state_dict()
    return {name for name, weight in plain("export").state_dict().items() if not weight.equal(before[name])}


@pytest.mark.parametrize(("target", "weight"), [("wte", "transformer.wte.weight"), ("lm_head", "lm_head.weight")])
def test_an_adapter_on_one_of_a_tied_pair_changes_that_one_alone(gpt2, target, weight):
    assert changed_in_export(fitted(gpt2, lora={"rank": 2, "targets": [target]}), gpt2) == {weight}


@pytest.mark.parametrize(
    ("targets", "ends"),
    [
        (["experts"], {"gate_up_proj", "down_proj"}),
        (["experts.down_proj"], {"down_proj"}),
        (["w1", "w2", "w3"], {"gate_up_proj", "down_proj"}),
    ],
    ids=["layer", "weight", "names before fusing"],
)
def test_fused_experts_can_be_named(tmp_path, targets, ends):
    base = tiny.save_causal_lm(tmp_path / "base", "mixtral", **EXPERTS)
    names = changed_in_export(fitted(base, lora={"rank": 2, "targets": targets}), base)
    assert names == {f"model.layers.{layer}.mlp.experts.{end}" for layer in (0, 1) for end in ends}


def test_a_target_that_is_not_there_is_named(gpt2):
    with pytest.raises(MetalmError, match=r"'c_atn', and the model has no such layer.*'c_attn'"):
        fitted(gpt2, steps=1, lora={"rank": 2, "targets": ["c_fc", "c_atn"]})


def test_a_misspelt_target_is_refused_beside_fused_experts_too(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base", "mixtral", **EXPERTS)
    with pytest.raises(MetalmError, match="'q_prj', and the model has no such layer"):
        fitted(base, lora={"rank": 2, "targets": ["experts", "q_prj"]})


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_an_encoder_decoders_shared_embedding_can_be_named(tmp_path, model_type):
    settings = tiny_tasks.arguments(tmp_path, "text_to_text", tokenizer=None)
    base = tiny_tasks.save_model(tmp_path / "base", "text_to_text", model_type)
    module = Seq2SeqLM(base, lora={"rank": 2, "targets": ["shared"]}, learning_rate=2e-2)
    trainer(max_steps=2, limit_val_batches=0).fit(module, tiny_tasks.build(**settings)[1])
    module.export("export")
    before, after = (transformers.AutoModelForSeq2SeqLM.from_pretrained(folder) for folder in (base, "export"))
    ids = torch.tensor([module.tokenizer(" ".join(tiny_tasks.WORDS)).input_ids])
    logits = [model.eval()(ids, decoder_input_ids=ids).logits for model in (before, after, module.model)]
    assert not torch.allclose(logits[0], logits[1], atol=1e-3)
    torch.testing.assert_close(logits[1], logits[2], atol=1e-4, rtol=1e-4)


def test_an_embedding_whose_adapter_could_not_be_merged_is_refused(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base", "opt", **tiny.CONFIGS["gpt_neox"], ffn_dim=8, word_embed_proj_dim=32)
    with pytest.raises(MetalmError, match="embed_positions, which works out its own rows"):
        fitted(base, lora={"rank": 2, "targets": ["embed_positions"]})


def test_a_layer_that_the_model_never_calls_is_refused(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base", "mamba", hidden_size=16, num_hidden_layers=1, state_size=2)
    data = small_data(train=tiny.records(2, max_words=3), rows="longest")
    with pytest.raises(MetalmError, match=r"never calls backbone\.layers\.0\.mixer\.dt_proj"):
        fitted(base, data, steps=1, lora={"rank": 2, "targets": ["dt_proj", "in_proj"]})


def test_weights_that_the_base_model_lacked_train(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base", "llama", tie_word_embeddings=False)
    lacking = {"lm_head.weight", "model.norm.weight"}
    file = f"{base}/model.safetensors"
    save_file({name: weight for name, weight in load_file(file).items() if name not in lacking}, file)
    with pytest.warns(UserWarning, match="start at random"):
        module = CausalLM(base, lora={"rank": 2}, learning_rate=1e-2, weights_dtype="bfloat16")
    before = weights_of(module.model)
    trainer(max_steps=2).fit(module, small_data())
    for name in lacking:
        weight = module.model.get_parameter(name)
        assert weight.dtype == torch.float32
        assert (weight != before[name]).all()


def test_beside_bfloat16_weights_all_that_trains_is_float32_and_moves(gpt2):
    module = CausalLM(gpt2, lora={"rank": 2}, learning_rate=1e-5, weights_dtype="bfloat16", warmup_steps=0)
    data = marked("<go>")
    trainer().validate(module, data, verbose=False)
    before = weights_of(module)
    trainer(max_steps=3).fit(module, data)
    for name, weight in module.named_parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16), name
        assert (weight != before[name]).float().mean() == pytest.approx(float(weight.requires_grad), abs=0.05), name
    module.export("export")
    ids = torch.tensor([[KNOWN, 5, 6]])
    torch.testing.assert_close(plain("export")(ids).logits, module.model.eval()(ids).logits.float(), atol=0.02, rtol=0)


def test_a_precision_that_rounds_the_adapters_gets_a_warning(gpt2):
    with pytest.warns(UserWarning, match="also makes the adapters bfloat16"):
        trainer(max_steps=1, precision="bf16-true", limit_val_batches=0).fit(CausalLM(gpt2, lora={}), small_data())


def test_a_copy_of_the_module_has_new_rows_of_its_own(gpt2):
    model = fitted(gpt2, marked("<go>"), steps=1).model.eval()
    ids = torch.tensor([[KNOWN, 5]])
    expected = model(ids).logits
    other = copy.deepcopy(model)
    model.transformer.wte.weight_new_rows.data.normal_()
    assert not torch.equal(model(ids).logits, expected)
    assert torch.equal(other(ids).logits, expected)


def test_a_new_classification_head_beside_bfloat16_weights_is_float32(tmp_path):
    settings = tiny_tasks.arguments(tmp_path, "classification")
    base = tiny_tasks.save_model(tmp_path / "encoder", "masked_lm", "bert")
    module = SequenceClassifier(base, lora={"rank": 2}, weights_dtype="bfloat16")
    trainer(max_steps=1).fit(module, tiny_tasks.build(**settings)[1])
    for weight in (module.model.classifier.weight, module.model.bert.pooler.dense.weight):
        assert (weight.dtype, weight.requires_grad) == (torch.float32, True)


@pytest.mark.parametrize("spare_rows", [0, 7])
def test_of_the_embeddings_only_the_new_tokens_rows_train(tmp_path, spare_rows):
    base = tiny.save_causal_lm(tmp_path / "base", vocab_size=KNOWN + spare_rows)
    fitted(base, marked("<|endoftext|>", "<go>"), weight_decay=0.5).export("export")
    before = plain(base).transformer.wte.weight
    before = before if spare_rows else torch.cat([before, before.mean(dim=0, keepdim=True)])
    assert (plain("export").transformer.wte.weight != before).any(dim=1).nonzero().tolist() == [[KNOWN]]


def test_naming_a_token_that_exists_trains_no_embeddings(gpt2):
    module = fitted(gpt2, marked("<|endoftext|>"))
    assert all("lora_" in name for name, weight in module.named_parameters() if weight.requires_grad)


def test_exported_adapters_load_with_peft_and_as_a_model(gpt2):
    module = CausalLM(gpt2, lora={"rank": 2}, learning_rate=2e-2)
    run = trainer(max_steps=2, callbacks=Export("adapters", adapters=True))
    run.fit(module, small_data())
    run.save_checkpoint("last.ckpt")
    main(["export", "last.ckpt", "again", "--adapters", "true"])
    expected = module.model.eval()(IDS).logits
    assert not torch.allclose(plain(gpt2)(IDS).logits, expected, atol=1e-3)
    for folder in ("adapters", "again"):
        torch.testing.assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(folder)(IDS).logits, expected)
        torch.testing.assert_close(CausalLM(folder).model.eval()(IDS).logits, expected)


def test_a_folder_that_peft_wrote_is_a_model(gpt2):
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["c_attn"], fan_in_fan_out=True)
    theirs = peft.get_peft_model(plain(gpt2), config)
    with warnings.catch_warnings(action="ignore"):
        theirs.save_pretrained("theirs")
    module = CausalLM("theirs")
    torch.testing.assert_close(module.model.eval()(IDS).logits, theirs(IDS).logits)
    before = weights_of(module)
    trainer(max_steps=1).fit(module, small_data())
    assert changed(before, module) == set(before)


def test_an_export_of_adapters_is_refused_before_a_run_without_any(gpt2):
    run = trainer(max_steps=1, callbacks=Export(adapters=True))
    with pytest.raises(MetalmError, match="no adapters to export"):
        run.fit(CausalLM(gpt2), small_data())
    assert run.global_step == 0


def test_adapters_are_not_exported_over_their_base_model(gpt2):
    fitted(gpt2, steps=1).export("base")
    before = plain("base").state_dict()
    module = fitted("base", steps=1)
    with pytest.raises(MetalmError, match="holds the model that the adapters are for"):
        module.export("./base/", adapters=True)
    run = trainer(max_steps=1, callbacks=Export("base", adapters=True))
    with pytest.raises(MetalmError, match="holds the model that the adapters are for"):
        run.fit(module, small_data())
    assert run.global_step == 0
    torch.testing.assert_close(plain("base").state_dict(), before, atol=0, rtol=0)


def test_adapters_are_not_exported_if_another_weight_has_changed(gpt2):
    module = fitted(gpt2, steps=1)
    module.model.transformer.ln_f.bias.data += 1e-4
    with pytest.raises(MetalmError, match=r"transformer\.ln_f\.bias differs.*Export the whole model"):
        module.export("adapters", adapters=True)
    module.export("adapters")
