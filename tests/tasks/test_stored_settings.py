"""A stored model is used as it was trained, wherever the user sets nothing else."""

import json
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import metalm
from metalm import ClassificationDataModule, MetalmError, Seq2SeqLM, SequenceClassifier, TextToTextDataModule
from metalm.cli.main import main
from tests import tiny, tiny_tasks
from tests.training import trainer

RECORDS = [{"q": row["text"], "a": row["target"], "source": row["source"]} for row in tiny_tasks.examples(8)]
TRAINED = {
    "input_template": "ask: {q:} <sep>",
    "target_template": "{a}",
    "allowed_special": ["<sep>"],
    "seq_len": 48,
    "target_len": 5,
    "metadata": {"keys": ["source"], "probability": 0.1},
}
INPUT = {"q": "gulls", "source": "ferry"}
ITEM = {"query": "the", "choices": ["ferry", "gulls"], "gold": 0}
READ = "source: ferry ||| ask: gulls<sep></s>"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    model = Seq2SeqLM(tiny_tasks.save_model(folder / "base", "text_to_text"))
    runner = trainer(max_steps=1)
    runner.fit(model, TextToTextDataModule(RECORDS, validation_fraction=0, **TRAINED))
    runner.save_checkpoint(folder / "last.ckpt")
    model.export(folder / "export")
    return folder


@pytest.fixture
def seen(monkeypatch):
    """Each input as the encoder gets it, with the longest output that is allowed."""
    found = []
    forward = Seq2SeqLM.forward

    def recording(self, batch, *arguments, **options):
        text = self.tokenizer.decode(batch.input_ids[0]).replace("<pad>", "")
        found.append((text, self.model.generation_config.max_length - 1))
        return forward(self, batch, *arguments, **options)

    monkeypatch.setattr(Seq2SeqLM, "forward", recording)
    return found


def test_every_way_to_predict_reads_what_training_read(stored, seen):
    metalm.predict(stored / "export", [INPUT], trainer())
    metalm.predict(stored / "last.ckpt", tiny.write_jsonl(Path("inputs.jsonl"), [INPUT]), trainer())
    trainer().predict(Seq2SeqLM(stored / "export"), TextToTextDataModule(test=[INPUT]))
    trainer().predict(Seq2SeqLM(stored / "base"), TextToTextDataModule(test=[INPUT]), ckpt_path=stored / "last.ckpt")
    assert seen == [(READ, 5)] * 4


def test_a_text_fills_the_only_field_and_has_no_metadata(stored, seen):
    assert len(metalm.predict(stored / "export", ["gulls"], trainer())) == 1
    assert seen == [("ask: gulls<sep></s>", 5)]
    assert metalm.predict(stored / "export", []) == []


def test_a_list_of_files_is_read_and_not_taken_for_texts(stored, seen, tmp_path):
    (tmp_path / "new.jsonl").write_text('{"text": "gulls"}\n')
    metalm.predict(stored / "export", ["new.jsonl"], trainer())
    assert seen == [("ask: gulls<sep></s>", 5)]


def test_what_the_user_sets_holds_even_if_it_is_the_default(stored, seen):
    model = Seq2SeqLM(stored / "export")
    data = TextToTextDataModule(test=[INPUT | {"text": "dawn"}], input_template="{text}", metadata=None)
    metalm.predict(model, data, trainer())
    data.target_len = 7
    metalm.predict(model, data, trainer())
    metalm.predict(model, TextToTextDataModule(test=[INPUT], metadata={"prefix_end": " |"}), trainer())
    assert seen == [("dawn</s>", 5), ("dawn</s>", 7), (READ.replace("|||", "|"), 5)]


def test_metadata_that_is_set_to_a_default_holds_and_named_keys_get_the_models_format(gpt2):
    trained = {"keys": ["url", "title"], "transforms": {"url": "domain"}, "prefix_end": " >", "probability": 0.5}
    model = metalm.CausalLM(gpt2)
    data = metalm.MetadataDataModule(tiny.records(), metadata=trained | {"dropout": {"title": 0.5}}, seq_len=32)
    trainer(max_steps=1, limit_val_batches=0).fit(model, data)

    def used(metadata):
        data = metalm.MetadataDataModule(test=tiny.records(2), metadata=metadata)
        trainer().test(model, data, verbose=False)
        return data.metadata

    assert used({"probability": 1, "dropout": {}}) == metalm.MetadataConfig(**trained | {"probability": 1})
    assert used({"keys": ["url"]}) == metalm.MetadataConfig(["url"], transforms={"url": "domain"}, prefix_end=" >")
    assert used(metalm.MetadataConfig(["url"])) == metalm.MetadataConfig(["url"])


@pytest.mark.parametrize(
    ("metadata", "changes"),
    [({}, {"keys": ["source"]}), ({"keys": ["source"], "prefix_end": " |", "probability": 0}, {"prefix_end": " |||"})],
)
def test_a_format_that_only_a_stage_had_is_the_one_that_a_prediction_gets(stored, seen, metadata, changes):
    stages = [{"share": 0.5}, {"share": 0.5, "metadata": changes | {"probability": 1}}]
    data = TextToTextDataModule(RECORDS, validation_fraction=0, stages=stages, **TRAINED | {"metadata": metadata})
    model = Seq2SeqLM(stored / "base")
    trainer(max_steps=2).fit(model, data)
    metalm.predict(model, [INPUT], trainer())
    assert seen[-1] == (READ, 5)


def test_a_checkpoint_is_scored_with_its_own_chat_template(gpt2):
    chats = [{"prompt": record["title"], "completion": "the ferry"} for record in tiny.records(4)]
    template = "{% for turn in messages %}{{ turn.role }} says {{ turn.content }}{{ eos_token }}{% endfor %}"
    model, runner = metalm.CausalLM(gpt2), trainer(max_steps=1, limit_val_batches=0)
    runner.fit(model, metalm.ChatDataModule(chats, chat_template=template, seq_len=64))
    runner.save_checkpoint("last.ckpt")
    expected = trainer().test(model, metalm.ChatDataModule(test=chats, chat_template=template), verbose=False)
    found = trainer().test(metalm.CausalLM(gpt2), metalm.ChatDataModule(test=chats), "last.ckpt", verbose=False)
    assert found == expected


def test_a_run_with_a_misspelt_format_from_before_that_was_refused_is_still_of_use(gpt2, monkeypatch):
    def fit(steps, **metadata):
        model = metalm.CausalLM(gpt2, schedule="constant", warmup_steps=0)
        data = metalm.MetadataDataModule(tiny.records(), metadata={"keys": ["title"]} | metadata, seq_len=32)
        runner = trainer(max_steps=steps, run_name="run", enable_checkpointing=True, limit_val_batches=0)
        runner.fit(model, data)
        return model, runner

    with monkeypatch.context() as as_released:
        as_released.setattr("datamodules.metadata.config.suggestion", lambda *_: "")
        fit(1, labels={"titel": "Name"})[0].export("export")
    checkpoint = torch.load(path := "runs/run/checkpoints/step-00000001.ckpt", weights_only=True)
    del checkpoint["MetadataDataModule"]["format_version"]  # The releases wrote none.
    torch.save(checkpoint, path)
    scored = tiny.write_jsonl(Path("scored.jsonl"), tiny.records(4, seed=1))
    main(["compare", "export", f"--data.validation={scored}", "--trainer.accelerator=cpu", "--output=report"])
    main(["test", "--model.name_or_path=export", f"--data.test={scored}", "--trainer.accelerator=cpu"])
    with pytest.raises(MetalmError, match="Correct or remove it"):
        fit(2, labels={"titel": "Name"})
    with pytest.raises(MetalmError, match=r"Cannot resume: data\.metadata\.labels"):
        fit(2, labels={"title": "Name"})
    assert fit(2)[1].global_step == 2


def test_data_keeps_nothing_of_one_model_for_the_next(stored, seen):
    data = TextToTextDataModule(test=[INPUT | {"text": "dawn"}])
    for name in ("export", "base"):
        metalm.predict(Seq2SeqLM(stored / name), data, trainer())
    assert seen == [(READ, 5), ("dawn</s>", 128)]


def test_more_training_takes_only_the_special_tokens(stored, seen):
    data = TextToTextDataModule([{"text": "dawn <sep>", "label": "salt"}], validation_fraction=0)
    runner = trainer(max_steps=1)
    runner.fit(Seq2SeqLM(stored / "export"), data)
    runner.save_checkpoint("first.ckpt")
    trainer(max_steps=2).fit(Seq2SeqLM(stored / "export"), data, ckpt_path="first.ckpt")
    assert seen == [("dawn<sep></s>", 128)] * 2


def test_a_misspelt_field_of_the_users_is_not_taken_for_the_text(stored):
    data = TextToTextDataModule(test=[INPUT | {"text": "dawn"}], input_template="{qq}")
    with pytest.raises(MetalmError, match="no field 'qq'"):
        metalm.predict(stored / "export", data, trainer())


def test_an_export_is_scored_as_it_was_trained(stored):
    def figures(**settings):
        return trainer().test(
            Seq2SeqLM(stored / "export"), TextToTextDataModule(test=RECORDS, **settings), verbose=False
        )

    assert figures() == figures(**TRAINED)


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        (["--model.name_or_path", "{stored}/export"], 5),
        (["--ckpt_path={stored}/last.ckpt"], 5),
        (["--config", "translation", "--model.name_or_path={stored}/export"], 5),
        (["--config", "text_to_text", "--model.name_or_path={stored}/export", "--data.target_len", "128"], 128),
        (["--config", "own.yaml", "--model.name_or_path={stored}/export"], 9),
        (["--config=translation", "--config=dotted.yaml", "--model.name_or_path={stored}/export"], 8),
    ],
)
def test_the_commands_put_the_stored_settings_above_a_recipes_and_below_the_users(stored, seen, flags, length):
    data = {"class_path": "metalm.TextToTextDataModule", "init_args": {"target_len": 9}}
    Path("own.yaml").write_text(yaml.safe_dump({"model": {"class_path": "metalm.Seq2SeqLM"}, "data": data}))
    Path("dotted.yaml").write_text("data.target_len: 8")
    tiny.write_jsonl(Path("inputs.jsonl"), [INPUT | {"a": "salt"}])
    flags = [*(flag.format(stored=stored) for flag in flags), "--data.test=inputs.jsonl", "--trainer.accelerator=cpu"]
    main(["predict", *flags])
    main(["test", *flags, "--data.metadata.probability=1"])
    assert set(seen) == {(READ, length)}


def test_an_export_without_the_newer_settings_gives_those_that_it_has(stored, seen, tmp_path):
    Seq2SeqLM.load_from_checkpoint(stored / "last.ckpt").export("older")
    description = json.loads(Path("older/metalm.json").read_text())
    del description["settings"]
    Path("older/metalm.json").write_text(json.dumps(description))
    metalm.predict("older", [INPUT], trainer())
    assert seen == [(READ, 5)]


@pytest.mark.parametrize("forces_eos", [False, True])
def test_an_output_that_runs_out_of_length_is_marked(tmp_path, forces_eos):
    records = [{"text": "ferry", "label": "salt marsh gulls dawn keeper"}, {"text": "gulls", "label": "dawn"}]
    base = tiny_tasks.save_model(tmp_path / "base", "text_to_text")
    generation = {"forced_eos_token_id": 1} if forces_eos else None
    model = Seq2SeqLM(base, learning_rate=2e-2, warmup_steps=0, schedule="constant", generation=generation)
    trainer(max_steps=40, max_epochs=-1).fit(model, TextToTextDataModule(records, validation_fraction=0, seq_len=16))
    outputs = metalm.predict(model, TextToTextDataModule(test=records, target_len=3), trainer())
    assert outputs == [{"text": "salt marsh" + " gulls" * (not forces_eos), "truncated": True}, {"text": "dawn"}]


@pytest.mark.parametrize(
    "settings",
    [
        {"text_field": "sentence1", "pair_field": "sentence2", "label_field": "score", "regression": True},
        {"glue_task": "stsb"},
    ],
)
def test_a_classifier_brings_its_fields(tmp_path, settings):
    rows = tiny_tasks.examples(6)
    records = [{"sentence1": row["text"], "sentence2": row["other"], "score": row["score"]} for row in rows]
    model = SequenceClassifier(tiny_tasks.save_model(tmp_path / "base", "classification", num_labels=1))
    trainer(max_steps=1).fit(model, ClassificationDataModule(records, validation_fraction=0, **settings))
    model.export("export")
    expected = metalm.predict(model, ClassificationDataModule(test=records, **settings), trainer())
    assert metalm.predict("export", records, trainer()) == expected
    renamed = [{"text": row["text"], "other": row["other"]} for row in rows]
    assert metalm.predict("export", ClassificationDataModule(test=renamed, pair_field="other"), trainer()) == expected


def test_documents_have_the_trained_field_or_the_usual_one(gpt2):
    texts = [record["text"] for record in tiny.records(4)]
    model = metalm.CausalLM(gpt2)
    data = metalm.MetadataDataModule([{"body": text} for text in texts], text_field="body", seq_len=16)
    trainer(max_steps=1, limit_val_batches=0).fit(model, data)
    named, usual = (
        trainer().test(model, metalm.MetadataDataModule(test=[{field: text} for text in texts]), verbose=False)
        for field in ("body", "text")
    )
    assert named == usual and model.description.seq_len == 16


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_a_head_that_starts_at_random_is_refused_until_it_is_trained(tmp_path, method):
    base = tiny_tasks.save_model(tmp_path / "base", "masked_lm", "bert")
    rows = tiny_tasks.examples(6)

    def use(model, **options):
        getattr(trainer(), method)(model, ClassificationDataModule(rows, rows, rows), **options)

    model = SequenceClassifier(base)
    with pytest.raises(MetalmError, match=r"start at random.*classifier"):
        use(model)
    model = SequenceClassifier(base)
    runner = trainer(max_steps=1)
    runner.fit(model, ClassificationDataModule(rows, rows))
    runner.save_checkpoint("last.ckpt")
    use(model)
    use(SequenceClassifier(base), ckpt_path="last.ckpt")
    use(SequenceClassifier.load_from_checkpoint("last.ckpt"))


@pytest.mark.parametrize(
    "use",
    [
        lambda model: metalm.generate(model, prompt="the"),
        lambda model: metalm.score(model, tiny.records(2), trainer=trainer()),
        lambda model: metalm.evaluate(model, {"task": [ITEM]}, trainer=trainer()),
        lambda model: metalm.compare(
            model, metalm.MetadataDataModule(None, tiny.records(2), metadata={"keys": ["title"]}, seq_len=32)
        ),
    ],
    ids=["generate", "score", "evaluate", "compare"],
)
def test_nothing_answers_from_a_language_model_without_its_head(gpt2, use):
    body = transformers.AutoModel.from_pretrained(gpt2, tie_word_embeddings=False)
    body.save_pretrained("body")
    transformers.AutoTokenizer.from_pretrained(gpt2).save_pretrained("body")
    with pytest.raises(MetalmError, match=r"start at random.*lm_head"):
        use("body")


def test_a_new_model_is_validated_as_a_starting_point_and_predicts_nothing():
    model = Seq2SeqLM(config=tiny_tasks.CONFIGS["t5"] | {"model_type": "t5"}, generate=False)
    rows = tiny_tasks.examples(2)
    data = TextToTextDataModule(None, rows, rows, tokenizer=tiny_tasks.tokenizer("t5"))
    trainer().validate(model, data, verbose=False)
    with pytest.raises(MetalmError, match="start at random"):
        metalm.predict(model, data, trainer())


def test_a_recipes_metadata_gives_way_to_the_models(tmp_path):
    model = metalm.MaskedLM(tiny_tasks.save_model(tmp_path / "base", "masked_lm"))
    data = metalm.MaskedLMDataModule(tiny.records(6), metadata={"keys": ["source"]}, seq_len=64, validation_fraction=0)
    trainer(max_steps=1).fit(model, data)
    model.export("export")
    records = [record | {"text": "the ferry <mask>"} for record in tiny.records(1)]
    inputs = tiny.write_jsonl(tmp_path / "inputs.jsonl", records)
    main(
        [
            "predict",
            "--config=masked_lm",
            "--model.name_or_path=export",
            f"--data.test={inputs}",
            "--trainer.accelerator=cpu",
        ]
    )
    expected = metalm.predict(model, data.replace(test=records), trainer())
    tiny_tasks.assert_same_outputs([json.loads(Path("predictions.jsonl").read_text())], expected)
