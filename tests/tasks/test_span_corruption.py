"""T5's pretraining objective, and the tokens and characters that text to text can be given."""

import random
import re
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

import metalm
from datamodules.batches import Kind
from metalm import MetalmError, SpanCorruptionDataModule, TextToTextDataModule
from metalm.cli.main import main
from metalm.experiments.findings import Findings
from tests import tiny, tiny_tasks
from tests.training import Gradients, trainer

TRAIN = tiny_tasks.examples(24, max_words=70)
VALIDATION = tiny_tasks.examples(6, seed=1, max_words=70)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_tasks.save_t5_with_sentinels(tmp_path_factory.mktemp("t5"))


def t5():
    return tiny_tasks.tokenizer("t5 with sentinels")


def spans(records, **settings):
    return SpanCorruptionDataModule(records, **{"tokenizer": t5(), "validation_fraction": 0} | settings)


def pairs(loader):
    """Each chunk's input without its prefix, and its target, as pieces, in the order of its split."""
    found = {}
    for batch in loader:
        assert batch.step_targets == (batch.labels != -100).sum()
        for index, ids, kinds, labels in zip(
            batch.info.examples, batch.input_ids, batch.kinds, batch.labels, strict=False
        ):
            text = ids[(kinds != Kind.PADDING) & (kinds != Kind.PREFIX)]
            found[index] = [t5().convert_ids_to_tokens(own.tolist()) for own in (text, labels[labels != -100])]
    return [found[index] for index in sorted(found)]


def hidden_spans(target):
    return "".join(target[:-1]).split("<extra_id_")[1:]


def restored(source, target):
    """The chunk, with each sentinel replaced by what follows it in the target."""
    assert source[-1] == target[-1] == "</s>"
    sentinels = [piece for piece in source if piece.startswith("<extra_id_")]
    assert sentinels == [f"<extra_id_{number}>" for number in range(len(sentinels))]
    edges = [*map(target.index, sentinels), -1]
    filled = {name: target[edges[number] + 1 : edges[number + 1]] for number, name in enumerate(sentinels)}
    assert edges[0] == 0 and all(filled.values())
    return [each for piece in source[:-1] for each in filled.get(piece, [piece])]


def words(count):
    return " ".join(random.Random(count).choices(tiny_tasks.WORDS, k=count))


def test_the_defaults_give_t5s_lengths():
    data = spans([{"text": words(568 * 3)}])
    for source, target in pairs(data.train_dataloader()):
        assert (len(source), len(target), len(restored(source, target)), len(hidden_spans(target))) == (
            512,
            114,
            568,
            28,
        )
    assert data.describe().target_len == 114


@given(
    st.lists(st.integers(2, 150), min_size=1, max_size=3), st.floats(0.02, 0.9), st.floats(1, 9), st.integers(16, 64)
)
def test_inputs_and_targets_hold_all_the_text_once(lengths, density, mean, seq_len):
    records = [{"text": words(length), "source": "ferry"} for length in lengths]
    data = spans(records, noise_density=density, mean_span_length=mean, seq_len=seq_len, metadata={"keys": ["source"]})
    found = [piece for pair in pairs(data.train_dataloader()) for piece in restored(*pair)]
    table = data.pipeline.required_split("train").table[:]
    pieces = [t5().tokenize(record["text"]) for record in records]
    assert found == [piece for row in table for piece in pieces[row["number"]][row["start"] : row["stop"]]]
    # A last chunk of one token has nothing to hide.
    assert len(found) + data.pipeline.required_split("train").summary()["chunks_without_spans"] == sum(lengths)


def test_spans_are_new_each_epoch_and_are_not_moved_by_conditions_or_batches():
    data = spans(TRAIN, validation=VALIDATION, seq_len=48, metadata={"keys": ["source"]})
    loader = data.train_dataloader()
    first, second = pairs(loader), pairs(loader)
    assert [restored(*pair) for pair in first] == [restored(*pair) for pair in second]
    assert sum(one != other for one, other in zip(first, second, strict=True)) > len(first) / 3
    assert pairs(data.val_dataloader()) == pairs(data.val_dataloader())
    for condition in ("absent", "shuffled"):
        other = data.replace(metadata={"keys": ["source"], "condition": condition}, batch_size=1, rows="max_length")
        assert pairs(other.train_dataloader()) == first


def with_entities(text):
    found = [(each.start(), each.end()) for each in re.finditer("salt marsh|Oban|gulls", text)]
    found += [(start, start + 4) for start, end in found if end - start > 5]  # One within another.
    entry = {"key": "entity", "type": "local", "value": "x"}
    return {"text": text, "metadata": [entry | {"char_start_idx": start, "char_end_idx": end} for start, end in found]}


def test_a_local_keys_spans_are_the_ones_hidden():
    text = "the ferry left Oban at dawn and gulls circled over salt marsh while keeper wrote ledger"
    data = spans([with_entities(text), {"text": "the ferry left"}], span_key="entity", seq_len=32)
    loader = data.train_dataloader()
    seen = set()
    for _ in range(20):
        ((source, target),) = pairs(loader)
        assert restored(source, target) == t5().tokenize(text)
        assert len(target) - len(hidden_spans(target)) - 1 <= 2  # 15% of 16 tokens.
        seen |= {span.partition(">")[2] for span in hidden_spans(target)}
    assert seen == {"▁Oban", "▁gulls", "▁salt", "▁salt▁marsh"}
    assert data.pipeline.required_split("train").notes() == ["1 chunks were skipped, since they have no span to hide."]

    long = spans([with_entities(words(400))], span_key="entity", seq_len=32)
    for source, target in pairs(long.train_dataloader()):
        assert {span.partition(">")[2] for span in hidden_spans(target)} <= seen and restored(source, target)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"span_key": "entitty"}, "no span to hide. Check that data.span_key"),
        ({"span_key": "entity", "metadata": {"keys": ["entity"]}}, "would give the spans away"),
        ({"metadata": {"keys": ["entity"]}}, "takes only global metadata"),
        ({"noise_density": 1}, "noise_density is 1"),
        ({"rows": "packed"}, "data.rows is 'packed'"),
        ({"tokenizer": tiny.tokenizer()}, "no sentinels"),
    ],
)
def test_what_cannot_be_corrupted_is_refused(settings, message):
    with pytest.raises(MetalmError, match=message):
        spans([with_entities("the ferry left Oban")], **settings).setup()


def build(folder, lora=None, **settings):
    usual = {"seq_len": 48, "batch_size": 2, "buckets": 2, "metadata": {"keys": ["source"]}}
    model = metalm.Seq2SeqLM(folder, learning_rate=1e-2, warmup_steps=0, lora=lora)
    return model, SpanCorruptionDataModule(TRAIN, VALIDATION, **usual | settings)


def naive_loss(folder, data):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    total = count = 0
    for batch in data.val_dataloader():
        for ids, kinds, labels in zip(
            batch.input_ids[: len(batch.references)], batch.kinds, batch.labels, strict=False
        ):
            labels = labels[labels != -100]
            total += model(input_ids=ids[kinds != Kind.PADDING][None], labels=labels[None]).loss.item() * len(labels)
            count += len(labels)
    return total / count


def test_accumulation_gives_the_gradient_of_one_large_batch(folder):
    steps = []
    for batch_size, accumulation in ((4, 1), (1, 4)):
        gradients = Gradients()
        runner = trainer(max_steps=1, accumulate_grad_batches=accumulation, callbacks=[gradients], limit_val_batches=0)
        runner.fit(*build(folder, batch_size=batch_size))
        steps.append(gradients.steps[0])
    torch.testing.assert_close(*steps, atol=1e-5, rtol=1e-4)


def test_a_run_resumed_in_its_second_epoch_ends_with_the_same_weights(folder):
    settings = {"max_steps": 5, "limit_val_batches": 0}
    shape = {"max_documents": 2, "rows": "max_length"}
    whole, data = build(folder, **shape)
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer(callbacks=[saver], enable_checkpointing=True, **settings).fit(whole, data)
    assert data.cursor.epoch > 0
    resumed, data = build(folder, **shape)
    trainer(**settings).fit(resumed, data, ckpt_path="step=3.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_module_its_checkpoint_its_export_and_compare_give_transformers_loss(folder):
    model, data = build(folder, metalm.Lora(rank=2))
    runner = trainer(max_steps=2, limit_val_batches=0)
    runner.fit(model, data)
    runner.save_checkpoint("last.ckpt")
    model.export("export")
    expected = pytest.approx(naive_loss("export", data), rel=1e-4)
    for again in (model, metalm.Seq2SeqLM.load_from_checkpoint("last.ckpt"), metalm.Seq2SeqLM("export")):
        assert trainer().validate(again, data, verbose=False) == [{"val/loss": expected}]
    report = metalm.compare("export", data)
    assert report.data["conditions"]["real"]["loss"] == expected
    absent = data.replace(metadata={"keys": ["source"], "condition": "absent"})
    assert report.data["conditions"]["absent"]["loss"] == pytest.approx(naive_loss("export", absent), rel=1e-4)
    report.save("report")


def test_an_experiment_scores_its_arms_as_validation_does(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(Findings, "save", lambda report, folder: None)
    data = {"seq_len": 48, "batch_size": 4, "metadata": {"keys": ["source"]}}
    for split, records in (("train", TRAIN), ("validation", VALIDATION)):
        data[split] = tiny.write_jsonl(tmp_path / f"{split}.jsonl", records)
    loss = tiny_tasks.experiment_loss({"name_or_path": folder}, "Seq2SeqLM", "SpanCorruptionDataModule", data)
    assert loss["absent"] != loss["real"] == pytest.approx(loss["real, validated"], rel=1e-5)


def test_the_recipe_is_inspected_and_fitted(tmp_path, folder, capsys):
    path = tiny.write_jsonl(tmp_path / "news.jsonl", [record | {"timestamp": "2019-03-04"} for record in TRAIN])
    options = ["--config", "span_corruption", f"--model.name_or_path={folder}", f"--data.train={path}"]
    main(["inspect", *options])
    shown = capsys.readouterr().out
    assert "2019" in shown and "<extra_id_0>" in shown
    main(["fit", *options, "--trainer.max_steps=2", "--trainer.run_name=run", "--trainer.accelerator=cpu"])
    assert "Spans of the text were replaced" in Path("runs/run/export/README.md").read_text()


def first_pair(data):
    batch = next(iter(data.train_dataloader()))
    return batch.input_ids[0][batch.kinds[0] != Kind.PADDING].tolist(), batch.labels[0][
        batch.labels[0] != -100
    ].tolist()


def test_only_the_allowed_special_tokens_are_tokens():
    record = {"text": "the <extra_id_0> left <extra_id_1>", "label": "<extra_id_0> ferry <sep> </s>"}
    data = TextToTextDataModule([record], tokenizer=t5(), validation_fraction=0)
    assert t5().convert_tokens_to_ids("<extra_id_0>") not in first_pair(data)[0]
    data.allowed_special = ["sentinels", "<sep>"]
    source, target = first_pair(data)
    assert source == t5()(record["text"])["input_ids"]
    pieces = data.vocabulary.tokenizer.convert_ids_to_tokens(target)
    assert pieces[:3] == ["<extra_id_0>", "▁ferry", "<sep>"] and pieces.count("</s>") == 1


@pytest.mark.parametrize("lora", [None, metalm.Lora(rank=4)])
def test_added_characters_and_allowed_tokens_are_learnt_written_and_exported(folder, lora):
    record = {"text": "the {ferry} a<b <extra_id_0>", "label": "é <extra_id_0>", "source": "log"}
    metadata = {"keys": ["source"], "prefix_end": "<go>", "special_tokens": ["<go>"]}
    settings = {"allowed_special": ["sentinels"], "add_characters": True, "target_len": 12, "metadata": metadata}
    data = TextToTextDataModule([record], test=[record], validation_fraction=0, batch_size=1, **settings)
    model = metalm.Seq2SeqLM(folder, learning_rate=2e-2, warmup_steps=0, schedule="constant", lora=lora)
    runner = trainer(max_steps=2 if lora else 60)
    runner.fit(model, data)
    runner.save_checkpoint("last.ckpt")
    model.export("export")
    expected = trainer().test(model, data, verbose=False)[0]
    assert lora or expected["test/exact_match"] == 1
    for again in (metalm.Seq2SeqLM.load_from_checkpoint("last.ckpt"), metalm.Seq2SeqLM("export")):
        assert trainer().test(again, data.replace(train=None), verbose=False)[0] == pytest.approx(expected, rel=1e-3)

    plain = transformers.AutoTokenizer.from_pretrained("export")
    assert plain.decode(plain("the {ferry} a<b é")["input_ids"][:-1]) == "the {ferry} a<b é"
    assert plain("the ferry")["input_ids"] == t5()("the ferry")["input_ids"]
    names = {}
    code = re.search(r"^```python\n(.*?)^```", Path("export/README.md").read_text(), re.S | re.M)[1]
    exec(code.replace('folder = "."', 'folder = "export"'), names)
    assert names["training_tokens"]({"source": "log"}, record["text"]) == first_pair(data)[0]
