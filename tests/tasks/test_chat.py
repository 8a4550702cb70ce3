"""Training on conversations, and using the result."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import metalm
from callbacks.generation import Writer
from datamodules.errors import printable
from datamodules.tasks.chat.prefix import chat_template
from metalm.cli.main import main
from metalm.experiments.findings import Findings
from tests import chat_templates, tiny, tiny_chat, tiny_tasks
from tests.training import Gradients, trainer

TRAIN = tiny_chat.conversations(24)
VALIDATION = tiny_chat.conversations(6, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_chat.save_model(tmp_path_factory.mktemp("chat"))


def build(folder, lora=None, **settings):
    usual = {"seq_len": 192, "batch_size": 2, "metadata": {"keys": ["source"]}}
    model = metalm.CausalLM(folder, learning_rate=1e-2, warmup_steps=0, lora=lora)
    return model, metalm.ChatDataModule(TRAIN, VALIDATION, **usual | settings)


def naive_loss(folder, with_metadata):
    """With transformers alone, one conversation at a time: the mean loss and the number of targets."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    own = transformers.AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for record in VALIDATION:
        options = {"metadata": {"source": record["source"]}} if with_metadata else {}
        ids, is_target = map(torch.tensor, tiny_chat.reference(own, record["messages"], **options))
        total += model(ids[None], labels=ids.where(is_target, -100)[None]).loss.item() * int(is_target.sum())
        count += int(is_target.sum())
    return total / count, count


@pytest.mark.parametrize("rows", ["packed", "buckets"])
def test_the_loss_is_that_of_each_conversation_alone(folder, rows):
    (result,) = trainer().validate(*build(folder, metadata=None, rows=rows), verbose=False)
    assert (result["val/loss"], result["val/tokens"]) == pytest.approx(naive_loss(folder, False), rel=1e-5)


def test_accumulation_gives_the_gradient_of_one_large_batch(folder):
    steps = []
    for batch_size, accumulation in ((4, 1), (1, 4)):
        gradients = Gradients()
        runner = trainer(max_steps=1, accumulate_grad_batches=accumulation, callbacks=[gradients], limit_val_batches=0)
        runner.fit(*build(folder, batch_size=batch_size))
        steps.append(gradients.steps[0])
    torch.testing.assert_close(*steps, atol=1e-5, rtol=1e-4)


def test_a_resumed_run_ends_with_the_same_weights(folder):
    settings = {"max_steps": 4, "limit_val_batches": 0}
    metadata = {"keys": ["source"], "probability": 0.5}
    whole, data = build(folder, metadata=metadata)
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer(callbacks=[saver], enable_checkpointing=True, **settings).fit(whole, data)
    resumed, data = build(folder, metadata=metadata)
    trainer(**settings).fit(resumed, data, ckpt_path="step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("lora", [None, metalm.Lora(rank=2)])
def test_a_module_its_checkpoint_and_its_export_give_one_loss_and_one_answer(folder, lora):
    model, data = build(folder, lora)
    runner = trainer(max_steps=3, limit_val_batches=0, callbacks=[metalm.Samples([{"source": "ferry"}], "gulls")])
    runner.fit(model, data)
    runner.save_checkpoint("last.ckpt")
    model.export("export")
    expected, _ = naive_loss("export", with_metadata=True)

    plain = transformers.AutoModelForCausalLM.from_pretrained("export")
    own = transformers.AutoTokenizer.from_pretrained("export")
    assert own.convert_tokens_to_ids("<|im_end|>") in plain.generation_config.eos_token_id
    messages = [{"role": "user", "content": "gulls"}]
    ids = own.apply_chat_template(messages, metadata={"source": "ferry"}, add_generation_prompt=True)["input_ids"]
    written = plain.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :].tolist()
    answer = own.decode([token for token in written if token not in plain.generation_config.eos_token_id])

    for again in (model, metalm.CausalLM.load_from_checkpoint("last.ckpt"), metalm.CausalLM("export")):
        assert metalm.generate(again, {"source": "ferry"}, "gulls", temperature=0, max_new_tokens=8) == answer
        assert trainer().validate(again, data, verbose=False)[0]["val/loss"] == pytest.approx(expected, rel=1e-4)
    assert metalm.generate("export", {"source": "ferry"}, messages=messages, temperature=0, max_new_tokens=8) == answer
    with pytest.raises(metalm.MetalmError, match="Give the user's turn"):
        metalm.generate("export")


def test_generation_is_given_the_saved_templates_tokens(folder):
    _, data = build(folder, tokenizer=tiny_chat.tokenizer("bos and trim"))
    writer = Writer(None, data.vocabulary, data.metadata, data.seq_len, chat_template(data.vocabulary))
    saved = data.describe().load_tokenizer()
    messages = TRAIN[0]["messages"][:-1]
    for values in ({}, {"source": "salt marsh"}):
        expected = saved.apply_chat_template(messages, metadata=values, add_generation_prompt=True)["input_ids"]
        assert writer.tokens(values, {"messages": messages})[0] == expected


def test_generate_takes_tools_and_variables_and_an_export_keeps_each_named_template():
    family = chat_templates.FAMILIES["llama 3"].source
    named = {"default": tiny_chat.TEMPLATES["chatml"][0], "tool_use": "{{ effort }}" + family, "rag": "{{ documents }}"}
    base = chat_templates.tokenizer.__wrapped__("llama 3")
    base.chat_template = named
    tiny.save_causal_lm("base", "llama", vocab_size=len(base), max_position_embeddings=1024)
    base.save_pretrained("base")
    model = metalm.CausalLM("base")
    model.prepare(metalm.ChatDataModule(TRAIN, tokenizer="base", metadata={"keys": ["source"]}).describe())
    model.export("export")
    saved = transformers.AutoTokenizer.from_pretrained("export")
    assert saved.chat_template.keys() == named.keys()
    stops = transformers.GenerationConfig.from_pretrained("export").eos_token_id
    assert set(saved.convert_tokens_to_ids(["<|im_end|>", "<|call|>"])) <= set(stops)

    question, tools = [{"role": "user", "content": "gulls"}], chat_templates.TOOLS
    options = {"tools": tools, "effort": "high", "add_generation_prompt": True}
    expected = saved.apply_chat_template(question, metadata={"source": "ferry"}, **options)["input_ids"]
    assert saved.decode(expected) == "source: ferry ||| " + base.apply_chat_template(
        question, tokenize=False, **options
    )
    opened, seen = metalm.CausalLM("export"), []
    opened.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].tolist()))
    settings = {"tools": tools, "max_new_tokens": 1}
    metalm.generate(opened, {"source": "ferry"}, "gulls", chat_template_kwargs={"effort": "high"}, **settings)
    assert seen == [expected]
    with pytest.raises(metalm.MetalmError, match="`efort`, since it has no such variable"):
        metalm.generate(opened, {}, "gulls", chat_template_kwargs={"efort": False}, **settings)


def test_the_cards_code_gives_the_tokens_of_training_and_runs(gpt2):
    """With a plain template, and a format that Jinja cannot compute."""
    metadata = {"keys": ["url", "source"], "transforms": {"url": "hash"}}
    record = tiny_chat.conversations(1, max_rounds=1)[0]
    data = metalm.ChatDataModule([record], tokenizer=gpt2, seq_len=128, metadata=metadata, validation_fraction=0)
    model = metalm.CausalLM(gpt2)
    model.prepare(data.describe())
    model.export("export")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", Path("export/README.md").read_text(), re.S | re.M))
    names = {}
    exec(code.replace('folder = "."', 'folder = "export"'), names)
    found = names["training_tokens"]({key: record[key] for key in metadata["keys"]}, record["messages"])
    assert found == tiny_chat.examples_of(data.train_dataloader())[0][0]


def test_compare_scores_the_assistants_tokens(folder):
    model, data = build(folder)
    (validated,) = trainer().validate(model, data, verbose=False)
    report = metalm.compare(model, data, by=["source"])
    rows = report.data["conditions"]
    assert rows["real"]["loss"] == pytest.approx(validated["val/loss"], rel=1e-5)
    assert (rows["absent"]["loss"], rows["absent"]["tokens"]) == pytest.approx(naive_loss(folder, False), rel=1e-5)
    report.save("report")


def test_compare_scores_every_example_of_a_conversation(folder):
    model, data = build(folder, chat_template=chat_templates.tokenizer("qwen 3").chat_template)
    (validated,) = trainer().validate(model, data, verbose=False)
    real = metalm.compare(model, data).data["conditions"]["real"]
    assert len(data.pipeline.required_split("validation")) > len(VALIDATION)
    assert (real["loss"], real["tokens"]) == pytest.approx((validated["val/loss"], validated["val/tokens"]), rel=1e-5)


def test_an_experiment_scores_its_arms_on_the_assistants_tokens(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(Findings, "save", lambda report, folder: None)
    data = {"seq_len": 192, "batch_size": 2, "metadata": {"keys": ["source"]}}
    for split, records in (("train", TRAIN), ("validation", VALIDATION)):
        data[split] = tiny.write_jsonl(tmp_path / f"{split}.jsonl", records)
    loss = tiny_tasks.experiment_loss({"name_or_path": folder}, "CausalLM", "ChatDataModule", data)
    assert loss["absent"] != loss["real"] == pytest.approx(loss["real, validated"], rel=1e-5)


def test_the_recipe_is_inspected_fitted_and_generated_from(tmp_path, folder, capsys):
    options = ["--config", "chat", f"--model.name_or_path={folder}", "--data.seq_len=192"]
    options += [f"--data.train={tiny.write_jsonl(tmp_path / 'chats.jsonl', TRAIN)}", "--data.metadata.keys=[source]"]
    main(["inspect", *options])
    shown = capsys.readouterr().out
    assert "conversations" in shown and "share of context" in shown and "<|im_start|>assistant" in shown
    main(["fit", *options, "--trainer.max_steps=2", "--trainer.run_name=run", "--trainer.accelerator=cpu"])
    capsys.readouterr()
    main(["generate", "runs/run/export", "--metadata={source: ferry}", "--prompt=gulls", "--max_new_tokens=4"])
    answer = metalm.generate("runs/run/export", {"source": "ferry"}, "gulls", max_new_tokens=4)
    assert capsys.readouterr().out == printable(answer) + "\n"
