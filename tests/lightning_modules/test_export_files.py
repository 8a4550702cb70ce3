"""An export's files name no folder of this machine, and have the names that transformers 4 reads."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import metalm
from tests import tiny, tiny_tasks
from tests.training import trainer

IDS = torch.arange(3, 27)[None]


def export(module, tokenizer, folder="export", **options):
    kind = metalm.MetadataDataModule if module.task == "causal_lm" else metalm.TextToTextDataModule
    data = kind(tiny_tasks.examples(4), tokenizer=tokenizer, seq_len=32, rows="longest", validation_fraction=0)
    trainer(max_steps=1).fit(module, data)
    module.export(folder, **options)


def read(name):
    return json.loads(Path("export", name).read_text())


def assert_same_logits(module, folder="export", **inputs):
    found, expected = (each.model.eval()(IDS, **inputs).logits for each in (type(module)(folder), module))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


LONGROPE = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
LAYERS = {"full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 7.0}}
LAYERS["sliding_attention"] = {"rope_type": "default", "rope_theta": 9.0}


@pytest.mark.parametrize(
    ("model_type", "config", "old_names"),
    [
        (
            "llama",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}},
            {"rope_theta": 7, "rope_scaling": None},
        ),
        (
            "llama",
            {"rope_parameters": LAYERS["full_attention"]},
            {"rope_theta": 7, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        ),
        (
            "gpt_neox",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0, "partial_rotary_factor": 0.5}},
            {"rotary_emb_base": 7, "rotary_pct": 0.5},
        ),
        (
            "gemma3_text",
            {"rope_parameters": LAYERS, "layer_types": list(LAYERS), "head_dim": 16},
            {"rope_theta": 7, "rope_local_base_freq": 9, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        ),
        (
            "phi3",
            {"rope_parameters": {"rope_type": "longrope", **LONGROPE}, "original_max_position_embeddings": 64},
            {"rope_scaling": {"type": "longrope", **LONGROPE}},
        ),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}, {"num_experts": 3}),
    ],
)
def test_a_config_has_the_old_names_too(model_type, config, old_names):
    base = tiny.save_causal_lm("base", model_type, **tiny.CONFIGS["llama"] | config, initializer_range=0.2)
    module = metalm.CausalLM(base)
    export(module, base)
    assert {name: read("config.json").get(name) for name in old_names} == old_names
    assert_same_logits(module)
    card = Path("export/README.md").read_text()
    assert f"transformers {transformers.__version__}" in card and "4.57 reads them too" in card


def test_an_infinite_setting_is_a_plain_number():
    config = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "num_hidden_layers": 1}
    module = metalm.CausalLM(tiny.save_causal_lm("base", "mamba2", chunk_size=8, **config))
    export(module, "base")
    assert read("config.json")["time_step_limit"] == [0, float("inf")]
    assert_same_logits(module)


def test_the_card_says_so_where_the_old_names_cannot_describe_the_model():
    rope = {"rope_type": "longrope", "attention_factor": 3.0, **LONGROPE}
    config = {"rope_parameters": rope, "original_max_position_embeddings": 64, "initializer_range": 0.2}
    module = metalm.CausalLM(tiny.save_causal_lm("base", "phi3", **tiny.CONFIGS["llama"] | config))
    export(module, "base")
    assert_same_logits(module)
    assert "Use transformers 5" in Path("export/README.md").read_text()


@pytest.mark.parametrize(
    ("is_scaled", "head_is_adapted", "is_tied"), [(True, False, True), (True, True, False), (False, False, False)]
)
def test_t5s_head_is_tied_only_if_its_logits_are_scaled(is_scaled, head_is_adapted, is_tied):
    """To transformers 4, the one setting says both."""
    base = tiny_tasks.save_model("base", "text_to_text", tie_word_embeddings=is_scaled)
    lora = {"rank": 2, "targets": ["lm_head"]} if head_is_adapted else None
    module = metalm.Seq2SeqLM(base, lora=lora, learning_rate=0.1, warmup_steps=0)
    export(module, base)
    assert read("config.json")["tie_word_embeddings"] == is_tied
    assert ("lm_head.weight" in load_file("export/model.safetensors")) != is_tied
    assert_same_logits(module, decoder_input_ids=IDS)


@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5 with sentinels"])
def test_the_tokenizer_has_a_class_and_settings_that_both_versions_read(kind):
    own = tiny_tasks.tokenizer(kind)
    export(metalm.CausalLM(config=tiny.CONFIGS["gpt2"] | {"model_type": "gpt2"}), own)
    settings = read("tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings
    saved = transformers.AutoTokenizer.from_pretrained("export")
    assert saved("the ferry <extra_id_1>", "left Oban") == own("the ferry <extra_id_1>", "left Oban")
    assert set(saved.all_special_ids) == set(own.all_special_ids)


@pytest.mark.parametrize("adapters", [False, True])
def test_every_file_of_an_export_and_a_checkpoint_follow_the_umask(gpt2, adapters):
    module = metalm.CausalLM(gpt2, lora={"rank": 2})
    before = os.umask(0o027)
    try:
        export(module, tiny.tokenizer(), adapters=adapters)
        module.trainer.save_checkpoint("last.ckpt")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in [*Path("export").iterdir(), Path("last.ckpt")]} == {0o640}


@pytest.mark.parametrize("adapters", [False, True])
def test_no_file_names_a_folder_above_the_base_model(tmp_path, adapters):
    base = tiny.save_causal_lm(tmp_path / "harbour-board/base", id2label={0: "/sea/tide"}, vocab_file=f"{tmp_path}/a")
    own = transformers.AutoTokenizer.from_pretrained(base, special_tokens_map_file=f"{base}/special.json")
    module = metalm.CausalLM(base, lora={"rank": 2}, learning_rate=0.1, warmup_steps=0)
    export(module, own, adapters=adapters)
    for path in Path("export").iterdir():
        assert b"harbour-board" not in path.read_bytes() and tmp_path.name.encode() not in path.read_bytes(), path
    assert adapters or read("config.json")["id2label"] == {"0": "/sea/tide"}
    assert_same_logits(module)


def test_adapters_find_their_base_model_on_another_machine_and_take_no_other(tmp_path, monkeypatch):
    base = tiny.save_causal_lm(tmp_path / "models/base")
    module = metalm.CausalLM(base, lora={"rank": 2}, learning_rate=0.1, warmup_steps=0)
    export(module, base, "copied/adapters", adapters=True)
    monkeypatch.setenv("METALM_CACHE", str(tmp_path / "other cache"))
    tiny.save_causal_lm("base", initializer_range=0.5)
    with pytest.raises(metalm.MetalmError, match="Put that model beside copied/adapters"):
        metalm.CausalLM("copied/adapters")
    shutil.move(base, "copied/base")
    assert_same_logits(module, "copied/adapters")
