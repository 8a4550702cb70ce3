"""What a vocabulary lacks is added for training, so that no target and no metadata value is lost."""

import json

import lightning as L
import pytest
import torch
import transformers

import metalm
from datamodules.batches import IGNORE
from datamodules.store.characters import CharacterCorpus
from metalm import MetalmError, Seq2SeqLM, TextToTextDataModule
from tests import tiny, tiny_tasks
from tests.conformance.architectures import LANGUAGES, tokenizer
from tests.distributed.processes import launch
from tests.training import trainer

T5 = tiny_tasks.tokenizer("t5 with sentinels")
BERT = tiny_tasks.tokenizer("bert")
NOTES = [
    {"text": "gulls", "label": '{"fare": "<5"}\nsalt\tmarsh', "port": "東京"},
    {"text": "ferry", "label": "if tide:\n    left\n\nend", "port": "大阪"},
]
SMALL = {"seq_len": 32, "target_len": 32, "batch_size": 2, "validation_fraction": 0}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return tiny_tasks.save_t5_with_sentinels(tmp_path_factory.mktemp("t5"))


def notes(records=NOTES, **settings):
    return TextToTextDataModule(records, **SMALL | settings)


def targets(data):
    return [
        row[row != IGNORE].tolist() for batch in data.train_dataloader() for row in batch.labels if row[0] != IGNORE
    ]


def all_tokens(data):
    batches = list(data.train_dataloader())
    tensors = [getattr(batch, name, batch.input_ids) for batch in batches for name in ("input_ids", "target_ids")]
    return {token for tensor in tensors for token in tensor.flatten().tolist()}


def test_targets_decode_to_what_was_written_also_with_plain_transformers(tmp_path):
    data = notes(tokenizer=T5)
    data.describe().write_tokenizer(tmp_path)
    plain = transformers.AutoTokenizer.from_pretrained(tmp_path)
    labels = [record["label"] for record in NOTES]
    assert sorted(plain.batch_decode(targets(data), skip_special_tokens=True)) == sorted(labels)
    assert sorted(plain(labels)["input_ids"]) == sorted(targets(data))
    assert plain("the ferry left <extra_id_0>")["input_ids"] == T5("the ferry left <extra_id_0>")["input_ids"]


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("TextToTextDataModule", T5),
        ("SpanCorruptionDataModule", T5),
        ("MetadataDataModule", T5),
        ("ChatDataModule", T5),
        ("MaskedLMDataModule", BERT),
        ("ClassificationDataModule", BERT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_objective_loses_a_target_or_a_metadata_value(name, own):
    text = "the ferry left" if name == "ClassificationDataModule" else "the {ferry}\nleft Tromsø"
    records = [record | {"text": text, "prompt": "gulls", "completion": text} for record in NOTES]
    metadata = {"keys": ["port"], "labels": {"port": "港"}, "prefix_end": " §"}
    settings = {"tokenizer": own, "metadata": metadata, "validation_fraction": 0, "seq_len": 96}
    if name == "ChatDataModule":
        settings["chat_template"] = "{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"
    if name == "MaskedLMDataModule":
        settings["mask_probability"] = 0.01
    data = getattr(metalm, name)(records, **settings)
    tokens = all_tokens(data)
    assert own.unk_token_id not in tokens
    written = "".join(data.vocabulary.tokenizer.convert_ids_to_tokens(list(tokens)))
    assert set("東京大阪港§") <= set(written)
    assert ("\n" in written) == ("\n" in text)


def test_tags_are_not_lost():
    span = {"key": "html", "type": "local", "char_start_idx": 0, "char_end_idx": 3, "value": "b"}
    records = [{"text": "the ferry", "metadata": [span]}]
    data = metalm.MaskedLMDataModule(records, tokenizer=BERT, metadata={"keys": ["html"]}, validation_fraction=0)
    assert BERT.unk_token_id not in all_tokens(data)


def test_a_letter_and_its_accent_that_become_one_character_are_not_lost():
    from tokenizers import normalizers

    own = transformers.PreTrainedTokenizerFast(
        tokenizer_object=T5.backend_tokenizer, eos_token="</s>", unk_token="<unk>", pad_token="<pad>"
    )
    own.backend_tokenizer.normalizer = normalizers.NFKC()
    assert own.unk_token_id not in all_tokens(notes([{"text": "a", "label": "cafe\u0301"}], tokenizer=own))


@pytest.mark.parametrize("kind", LANGUAGES)
def test_a_multilingual_tokenizer_gains_characters_and_keeps_its_codes(kind):
    source, target = LANGUAGES[kind]
    own = tokenizer(kind)
    if kind == "mbart50":  # It takes its first three pieces to be SentencePiece's special ones.
        own = transformers.MBart50Tokenizer(vocab=[(piece, -1.0) for piece in ("<unk>", "<s>", "</s>", *"▁aefl")])
    data = notes(tokenizer=own, source_language=source, target_language=target, target_len=64)
    description = data.describe()
    decoded = description.load_decoder().batch_decode(targets(data), skip_special_tokens=True)
    assert sorted(decoded) == sorted(record["label"] for record in NOTES)
    again = data.replace(tokenizer=description.load_tokenizer())
    assert again.vocabulary.digest == data.vocabulary.digest


def test_marian_cannot_gain_characters_and_says_how_to_go_on():
    with pytest.raises(MetalmError, match="add_characters=false"):
        notes(tokenizer=tokenizer("marian")).describe()
    assert targets(notes(tokenizer=tokenizer("marian"), add_characters=False))


def test_only_what_training_needs_is_added():
    records = [{"text": "line\nbreak", "label": "{", "kind": "kept"}, {"text": "a", "label": "ø", "kind": "other"}]
    data = notes(
        records, tokenizer=T5, where={"kind": "kept"}, validation=[{"text": "a", "label": "é", "kind": "kept"}]
    )
    assert data.vocabulary.tokenizer.get_vocab().keys() - T5.get_vocab().keys() == {"{"}
    assert "'é'" in data.pipeline.split("validation").notes()[0]


@pytest.mark.parametrize(("setting", "added"), [(None, False), (True, True)])
def test_a_classifier_gains_the_characters_of_its_inputs_on_request(setting, added):
    records = [{"text": "salt 🌊", "label": "yes"}, {"text": "dawn", "label": "no"}]
    data = metalm.ClassificationDataModule(records, tokenizer=BERT, add_characters=setting, validation_fraction=0)
    assert (BERT.unk_token_id not in all_tokens(data)) == added


def test_a_changed_file_gives_its_new_characters(tmp_path):
    data = notes(tiny.write_jsonl(tmp_path / "notes.jsonl", NOTES), tokenizer=T5)
    data.setup()
    tiny.write_jsonl(tmp_path / "notes.jsonl", [{"text": "a", "label": "ø"}])
    data.setup()
    assert data.vocabulary.tokenizer.get_vocab().keys() - T5.get_vocab().keys() == {"ø"}


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_a_trained_model_brings_its_characters_wherever_it_is_used(t5, lora):
    records = [{"text": "gulls", "label": "{salt\nmarsh"}, {"text": "ferry", "label": "dawn\tø"}]
    settings = {"learning_rate": 2e-2, "warmup_steps": 0, "schedule": "constant", "lora": lora}
    model, runner = Seq2SeqLM(t5, **settings), trainer(max_steps=2 if lora else 80)
    runner.fit(model, notes(records, tokenizer=t5))
    runner.save_checkpoint("last.ckpt")
    model.export("export")
    if not lora:
        assert metalm.predict("export", records, trainer()) == [{"text": record["label"]} for record in records]

    def score(module, **options):
        return trainer().test(module, TextToTextDataModule(test=records, tokenizer=t5), verbose=False, **options)[0]

    expected = pytest.approx(score(model), rel=1e-3)
    assert score(Seq2SeqLM("export")) == expected
    assert score(Seq2SeqLM(t5, **settings), ckpt_path="last.ckpt") == expected


def test_under_lora_the_new_characters_train_and_no_other_rows(t5):
    model = Seq2SeqLM(t5, lora={"rank": 2}, learning_rate=1e-2, warmup_steps=0)
    model.prepare(notes(tokenizer=t5).describe())
    model.export("before")
    trainer(max_steps=2).fit(model, notes())
    model.export("after")
    before, after = (Seq2SeqLM(name).model.get_input_embeddings().weight for name in ("before", "after"))
    assert len(before[len(T5) :].unique(dim=0)) == len(before) - len(T5) > 2
    assert (before != after).any(dim=1).nonzero().flatten().tolist() == list(range(len(T5), len(after)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_characters_in_a_models_spare_rows_survive_files_that_hold_only_adapters(tmp_path, dtype):
    own = tiny_tasks.tokenizer("t5")
    base = tiny_tasks.save_model(tmp_path / "base", "text_to_text", vocab_size=len(own) + 28)
    settings = {"lora": {"rank": 2}, "save_frozen_weights": False, "weights_dtype": dtype, "generate": False}
    model, runner = Seq2SeqLM(base, learning_rate=1e-2, **settings), trainer(max_steps=2)
    runner.fit(model, notes())
    runner.save_checkpoint("last.ckpt")
    model.export("adapters", adapters=True)
    modules = (model, Seq2SeqLM.load_from_checkpoint("last.ckpt"), Seq2SeqLM("adapters", generate=False))
    losses = [trainer().test(each, TextToTextDataModule(test=NOTES), verbose=False)[0]["test/loss"] for each in modules]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5 if dtype == "float32" else 2e-2)


def test_more_training_keeps_the_earlier_characters_with_their_ids_and_rows(t5):
    first = Seq2SeqLM(t5)
    trainer(max_steps=1).fit(first, notes())
    first.export("export")
    vocabulary, rows = first.tokenizer.get_vocab(), first.model.get_input_embeddings().weight.detach().clone()
    for model in (first, Seq2SeqLM("export")):
        model.hparams["learning_rate"] = 0.0
        trainer(max_steps=1).fit(model, notes([{"text": "a", "label": "!ø\n"}], tokenizer=t5))
        assert model.tokenizer.get_vocab() == vocabulary | {"ø": len(vocabulary)}
        torch.testing.assert_close(model.model.get_input_embeddings().weight[:-1], rows)


def test_a_model_that_is_only_scored_gains_nothing(t5):
    model = Seq2SeqLM(t5, generate=False)
    trainer().validate(model, notes(validation=NOTES), verbose=False)
    assert len(model.tokenizer) == model.model.config.vocab_size == len(T5)


def test_another_models_tokenizer_is_still_refused(tmp_path):
    model = Seq2SeqLM(tiny_tasks.save_model(tmp_path / "small", "text_to_text", "t5", vocab_size=50))
    with pytest.raises(MetalmError, match="model's own tokenizer"):
        trainer(max_steps=1).fit(model, notes(tokenizer=T5))


@pytest.mark.parametrize("task", ["text_to_text", "masked_lm"])
def test_a_run_with_added_characters_resumes_to_the_same_weights(tmp_path, t5, task):
    bert = tiny_tasks.save_model(tmp_path / "bert", "masked_lm", "bert")
    metadata = {"keys": ["port"], "prefix_end": "<go>", "special_tokens": ["<go>"]}

    def fit(steps, **options):
        if task == "text_to_text":
            model, data = Seq2SeqLM(t5, schedule="constant", warmup_steps=0), notes(metadata=metadata)
        else:
            model = metalm.MaskedLM(bert, schedule="constant", warmup_steps=0)
            data = metalm.MaskedLMDataModule(NOTES, text_field="label", metadata=metadata, seq_len=48)
        runner = trainer(max_steps=steps, max_epochs=-1, limit_val_batches=0)
        runner.fit(model, data, **options)
        runner.save_checkpoint(f"{steps}.ckpt")
        return model.state_dict()

    fit(2)
    torch.testing.assert_close(fit(4, ckpt_path="2.ckpt"), fit(4))


def test_lightnings_own_trainer_is_told_how_to_resume_a_run_from_before_characters_were_added(t5):
    runner = trainer(max_steps=1)
    runner.fit(Seq2SeqLM(t5), notes().replace(order=2))
    runner.save_checkpoint("old.ckpt")
    quiet = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with pytest.raises(MetalmError, match="add_characters=false"):
        L.Trainer(max_steps=2, **quiet).fit(Seq2SeqLM(t5), notes(), ckpt_path="old.ckpt")
    L.Trainer(max_steps=2, **quiet).fit(Seq2SeqLM(t5), notes(add_characters=False), ckpt_path="old.ckpt")


@pytest.mark.slow
def test_ranks_that_are_forked_resume_a_run_from_before_characters_were_added(t5, tmp_path):
    script = f"""
import metalm
def fit(steps, order):
    model = metalm.Seq2SeqLM({str(t5)!r})
    data = metalm.TextToTextDataModule({NOTES * 4!r}, **{SMALL!r}).replace(order=order)
    run = metalm.Trainer(accelerator="cpu", devices=2, strategy="ddp_notebook", max_steps=steps, run_name="old")
    run.fit(model, data)
    assert len(model.tokenizer) == {len(T5)}
fit(1, order=2)
fit(2, order=3)
"""
    launch(tmp_path, ["-c", script], timeout=120)


def test_a_job_of_an_array_reads_its_own_shards_first_and_none_twice(tmp_path, monkeypatch):
    files = [tiny.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": "a", "label": name}]) for name in "øéñü"]
    monkeypatch.setenv("METALM_CACHE", str(tmp_path / "cache"))
    read = []
    records = CharacterCorpus.records

    def recording(self, shard, *fields):
        read.append(shard.names[0][-len("ø.jsonl")])
        return records(self, shard, *fields)

    monkeypatch.setattr(CharacterCorpus, "records", recording)
    second, first = (notes(files, tokenizer=T5).new_pipeline(part=(job, 2)) for job in (1, 0))
    assert read == list("éüøñ")
    assert first.vocabulary.digest == second.vocabulary.digest == notes(files, tokenizer=T5).vocabulary.digest


@pytest.mark.parametrize("kind", ["t5", "mbart"])
def test_only_a_whole_target_ends_with_eos(kind):
    own = tokenizer(kind)
    languages = dict(zip(("source_language", "target_language"), LANGUAGES.get(kind, ()), strict=False))
    records = [{"text": "a", "label": "the " * count} for count in range(1, 12)]
    data = notes(records, tokenizer=own, target_len=8, batch_size=4, **languages)
    whole = [data.vocabulary.tokenizer(text_target=record["label"].strip())["input_ids"] for record in records]
    data.train = [record | {"label": record["label"].strip()} for record in records]
    closing = 1 + (kind == "mbart")
    assert sorted(targets(data)) == sorted(ids if len(ids) <= 8 else ids[: 8 - closing] for ids in whole)
    assert all(batch.step_targets == (batch.labels != IGNORE).sum() for batch in data.train_dataloader())


def test_the_arms_of_an_experiment_share_their_characters(tmp_path):
    records = [row | {"port": ["東京", "大阪"][index % 2]} for index, row in enumerate(tiny_tasks.examples(24))]
    data = {"train": tiny.write_jsonl(tmp_path / "rows.jsonl", records), "seq_len": 32, "validation_fraction": 0.3}
    config = {
        "model": {
            "class_path": "metalm.MaskedLM",
            "init_args": {"name_or_path": tiny_tasks.save_model(tmp_path / "bert", "masked_lm", "bert")},
        },
        "data": {"class_path": "metalm.MaskedLMDataModule", "init_args": data},
        "trainer": {"max_steps": 2, "accelerator": "cpu", "logger": False, "enable_progress_bar": False},
        "arms": {"plain": {"data.metadata.keys": []}, "port": {"data.metadata.keys": ["port"]}},
        "seeds": [0],
    }
    (tmp_path / "study.yaml").write_text(json.dumps(config))
    metalm.experiment("study.yaml")
    for arm in config["arms"]:
        checkpoint = next(tmp_path.glob(f"**/{arm}/seed-0/**/step*.ckpt"))
        assert set("東京大阪") <= metalm.MaskedLM.load_from_checkpoint(checkpoint).tokenizer.get_vocab().keys()
