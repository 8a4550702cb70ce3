import itertools
import json
import string

import pytest
import sacrebleu
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import metalm
from datamodules.tasks.pairs.corpus import parse_template
from lightning_modules import devices
from lightning_modules.metrics import TargetMetrics
from metalm import MetadataConfig, MetalmError, Seq2SeqLM, TextToTextDataModule
from metalm.predictions import predict
from tests import tiny, tiny_tasks
from tests.batches import split_loader
from tests.training import trainer

ROWS = [{"text": row["text"], "label": row["target"]} for row in tiny_tasks.examples(11)]
T5 = tiny_tasks.tokenizer("t5")


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    # Larger weights, or it only ever repeats its start token.
    return tiny_tasks.save_model(tmp_path_factory.mktemp("t5"), "text_to_text", initializer_factor=4.0)


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return tiny_tasks.save_model(tmp_path_factory.mktemp("bart"), "text_to_text", "bart")


def data_module(**settings):
    return TextToTextDataModule(**{"seq_len": 32, "target_len": 12, "batch_size": 2} | settings)


def shown(split="validation", **settings):
    loader = split_loader(data_module(**{"tokenizer": T5, "rows": "longest", "batch_size": 1} | settings), split)
    return [tuple(T5.decode(ids[0]).removesuffix("</s>") for ids in (b.input_ids, b.target_ids)) for b in loader]


def write(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return name


def plain_outputs(folder, rows, **options):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = (tokenizer(row["text"], return_tensors="pt") for row in rows)
    outputs = [model.generate(**one, max_new_tokens=12, **options)[0] for one in inputs]
    return [tokenizer.decode(output, skip_special_tokens=True) for output in outputs]


@pytest.mark.parametrize("header", ["", "input\ttarget\n", "Text\tLabel\n"])
def test_a_tsv_needs_no_header(tmp_path, header):
    file = write(tmp_path, "dev.tsv", header + '"salt, marsh\ttext\nferry\tnull\n')
    assert shown(validation=file) == [('"salt, marsh', "text"), ("ferry", "null")]


def test_templates_are_filled_from_records_after_the_metadata():
    row = {"q": "salt", "context": {"passage": "marsh"}, "answer": True, "source": "ferry"}
    templates = {"input_template": "q: {q} p: {context.passage}", "target_template": "{answer}!"}
    found = shown(validation=[row], metadata=MetadataConfig(keys=["source"]), seq_len=64, **templates)
    assert found == [("source: ferry ||| q: salt p: marsh", "true!")]


@pytest.mark.parametrize("column", ["dc:title", "Question:", "Ask!", "Q1: why?", "Size [cm", "No. 1"])
@pytest.mark.parametrize("name", ["dev.csv", "dev.tsv", "dev.jsonl"])
def test_a_template_names_any_column(tmp_path, name, column):
    texts = {
        "dev.csv": f"{column},Answer:\nsalt,marsh\n",
        "dev.tsv": f"{column}\tAnswer:\nsalt\tmarsh\n",
        "dev.jsonl": json.dumps({column: "salt", "Answer:": "marsh"}),
    }
    templates = {"input_template": f"q: {{{column}}}", "target_template": "{Answer:}"}
    assert shown(validation=write(tmp_path, name, texts[name]), **templates) == [("q: salt", "marsh")]


def test_an_empty_format_is_no_part_of_a_name(tmp_path):
    rows = [{"input": "salt", "label": "marsh", "context": {"passage": "ferry"}}]
    for source in (rows, write(tmp_path, "dev.tsv", "salt\tmarsh\n")):
        assert shown(validation=source, input_template="{text:}") == [("salt", "marsh")]
    assert shown(validation=rows, input_template="{context.passage:}") == [("ferry", "marsh")]


def test_a_template_has_the_pieces_that_str_format_finds():
    """A token store is known by these pieces."""
    for parts in itertools.product(["{{", "}}", "{text}", "{text:}", "a: b!\n", ""], repeat=4):
        template = "".join(parts[:2]) + "{a.0}" + "".join(parts[2:])
        assert parse_template("", template) == tuple(piece[:2] for piece in string.Formatter().parse(template))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{text", "braces"),
        ("{text}}", "braces"),
        ("{} {text}", "braces"),
        ("{:} {text}", "braces"),
        ("text", "braces"),
        ('As {"label": 1}: {text}', "double a brace"),
        ("{txt}", "mean 'text'"),
        ("{text!r}", "mean 'text'"),
        ("{text:>9}", "mean 'text'"),
    ],
)
def test_a_bad_template_is_explained(template, message):
    with pytest.raises(MetalmError, match=message):
        shown(validation=ROWS, input_template=template)


def test_aligned_files_stay_aligned_past_a_blank_line_and_must_be_equally_long(tmp_path):
    english, german = write(tmp_path, "a.en", "salt\n\nferry\n"), write(tmp_path, "a.de", "Salz\nnichts\nBoot")
    files = {"train": english, "train_target": german, "validation": english, "validation_target": german}
    assert shown(**files) == [("salt", "Salz"), ("", "nichts"), ("ferry", "Boot")]
    assert sorted(shown("train", **files)) == [("ferry", "Boot"), ("salt", "Salz")]
    with pytest.raises(MetalmError, match=r"3 lines and data.validation_target has 2"):
        shown(validation=english, validation_target=write(tmp_path, "b.de", "Salz\nBoot\n"), max_documents=1)


def test_a_long_target_is_cut_for_the_loss_and_whole_as_a_reference():
    batch = data_module(validation=[{"text": "salt", "label": "gulls " * 20}], tokenizer=T5).val_dataloader()[0]
    assert T5.decode(batch.labels[batch.labels >= 0]) == " ".join(["gulls"] * 11)
    assert batch.references == ("gulls " * 20,)


def test_batches_have_a_few_shapes_within_a_token_budget():
    rows = tiny_tasks.examples(300, max_words=60)
    data = data_module(train=rows, tokenizer=T5, seq_len=64, target_template="{target}", validation_fraction=0)
    batches = list(data.train_dataloader())
    assert 1 < len({batch.input_ids.shape + batch.target_ids.shape for batch in batches}) <= 4
    assert all(2 * 38 < batch.input_ids.numel() + batch.target_ids.numel() <= 2 * (64 + 12) for batch in batches)
    assert sorted(example for batch in batches for example in batch.info.examples) == list(range(300))


@pytest.mark.parametrize("name", ["t5", "bart", "biased"])
def test_the_plain_and_the_smoothed_loss_equal_transformers(request, name):
    folder = request.getfixturevalue("bart" if name == "biased" else name)
    plain, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model = Seq2SeqLM(folder, label_smoothing=0.1, generate=False)
    if name == "biased":
        plain.final_logits_bias[0, :50] = model.model.final_logits_bias[0, :50] = 3
    inputs = tokenizer(
        [r["text"] for r in ROWS], text_target=[r["label"] for r in ROWS], padding=True, return_tensors="pt"
    )
    labels = inputs["labels"].masked_fill_(inputs["labels"] == tokenizer.pad_token_id, -100)
    output = plain(**inputs)
    smoothed = torch.nn.functional.cross_entropy(output.logits.transpose(1, 2), labels, label_smoothing=0.1)
    figures = trainer().validate(model, data_module(validation=ROWS), verbose=False)[0]
    assert figures == pytest.approx({"val/loss": output.loss.item(), "val/smoothed_loss": smoothed.item()}, rel=1e-4)
    assert model._loss.is_chunked == (name != "biased")


def test_scores_summed_over_batches_equal_sacrebleus():
    references = [row["text"] + "." for row in tiny_tasks.examples(20)]
    outputs = [text.replace("gulls", "salt").replace("over ", "") for text in references[:-1]] + [""]
    metric = TargetMetrics(smoothed=False)
    metric.update(torch.tensor(6.0), torch.tensor(6.0), torch.tensor(3))
    for part in (slice(0, 7), slice(7, 7), slice(7, 20)):
        metric.add_texts(outputs[part], references[part])
    assert metric.compute() == {
        "loss": 2.0,
        "exact_match": sum(map(str.__eq__, outputs, references)) / 20,
        "bleu": sacrebleu.corpus_bleu(outputs, [references]).score,
        "chrf": sacrebleu.corpus_chrf(outputs, [references]).score,
    }


def test_validation_scores_what_transformers_generates(t5):
    outputs = plain_outputs(t5, ROWS)
    rows = [row | {"label": outputs[index]} if index < 4 else row for index, row in enumerate(ROWS)]
    figures = trainer().validate(Seq2SeqLM(t5), data_module(validation=rows), verbose=False)[0]
    assert figures["val/exact_match"] == pytest.approx(4 / 11)
    assert figures["val/chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, [[r["label"] for r in rows]]).score)


@pytest.mark.parametrize(("name", "fixed", "beams"), [("t5", True, 1), ("bart", True, 1), ("t5", False, 3)])
def test_outputs_equal_transformers_also_in_fixed_shapes(request, monkeypatch, name, fixed, beams):
    folder = request.getfixturevalue(name)
    monkeypatch.setattr(devices, "needs_fixed_shapes", lambda device: fixed)
    expected = plain_outputs(folder, ROWS, num_beams=beams)
    assert len(set(expected)) > 3
    outputs = predict(Seq2SeqLM(folder, beams=beams), data_module(test=ROWS), trainer())
    assert [output["text"] for output in outputs] == expected


def test_beams_are_refused_where_shapes_are_fixed(t5, monkeypatch):
    monkeypatch.setattr(devices, "needs_fixed_shapes", lambda device: True)
    with pytest.raises(MetalmError, match=r"cannot honour model.beams"):
        trainer().validate(Seq2SeqLM(t5, beams=2), data_module(validation=ROWS))


@pytest.mark.parametrize("name", ["inputs.tsv", "inputs.txt"])
def test_inputs_without_targets_are_predicted_but_not_scored(tmp_path, t5, name):
    data = data_module(test=write(tmp_path, name, "salt.\nferry left\n"))
    assert len(predict(Seq2SeqLM(t5), data, trainer())) == 2
    with pytest.raises(MetalmError, match="line 1: there is no target"):
        trainer().test(Seq2SeqLM(t5), data)


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_a_transformer_from_a_config_learns_to_answer_and_stop(model_type):
    rows = [{"text": "ferry", "label": "salt marsh"}, {"text": "gulls", "label": "dawn"}]
    config = tiny_tasks.CONFIGS[model_type] | {"model_type": model_type}
    config.pop("init_std", None)
    torch.manual_seed(0)
    model = Seq2SeqLM(config=config, learning_rate=1e-2, schedule="inverse_sqrt", warmup_steps=10)
    runner = trainer(max_epochs=-1, max_steps=40, check_val_every_n_epoch=40)
    runner.fit(model, data_module(train=rows, validation=rows, tokenizer=tiny.tokenizer()))
    assert runner.callback_metrics["val/exact_match"] == 1


def test_a_checkpoint_keeps_an_untied_head_and_the_generation_config(tmp_path):
    # As T5 1.1 and Flan-T5 are published.
    folder = tmp_path / "untied"
    tiny_tasks.save_model(folder, "text_to_text")
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    save_file(weights | {"lm_head.weight": weights["shared.weight"].flip(0)}, folder / "model.safetensors")
    config.pop("scale_decoder_outputs", None)
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    model, runner = Seq2SeqLM(folder), trainer(max_steps=1, limit_val_batches=0)
    model.model.generation_config.forced_bos_token_id = 7
    runner.fit(model, data_module(train=ROWS))
    runner.save_checkpoint("last.ckpt")
    Seq2SeqLM.load_from_checkpoint("last.ckpt").export("export")
    plain, ids = AutoModelForSeq2SeqLM.from_pretrained("export"), torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(*(each(ids, decoder_input_ids=ids).logits for each in (plain, model.model)))
    assert plain.generation_config.forced_bos_token_id == 7


def test_a_header_with_another_column_is_not_taken_for_an_example(tmp_path):
    assert shown("test", test=write(tmp_path, "test.tsv", "id\ttext\n1\tsalt\n")) == [("salt", "")]


def test_characters_that_are_not_added_are_named_before_training():
    rows = [{"text": "a < b", "label": "{c"}, {"text": "a < c", "label": "d"}, *ROWS]
    (note,) = data_module(train=rows, tokenizer=T5, add_characters=False).pipeline.split("train").notes()
    assert note.startswith("2 examples have characters that the tokenizer lacks: '<' '{'.")


def test_fp16_is_refused_for_t5(t5):
    with pytest.raises(MetalmError, match="bf16"):
        trainer(precision="16-true").fit(Seq2SeqLM(t5), data_module(train=ROWS))


def test_generation_holds_no_more_tokens_than_a_full_batch(tmp_path, monkeypatch):
    module = metalm.Seq2SeqLM(tiny_tasks.save_model(tmp_path / "t5", "text_to_text"))
    inputs = [{"text": word} for word in tiny_tasks.WORDS]
    sizes = {"seq_len": 128, "target_len": 32, "batch_size": 1}
    alone = metalm.predict(module, metalm.TextToTextDataModule(test=inputs, rows="longest", **sizes), trainer())
    generate = module.model.generate
    shapes = []
    monkeypatch.setattr(
        module.model, "generate", lambda **given: shapes.append(given["input_ids"].shape) or generate(**given)
    )
    assert metalm.predict(module, metalm.TextToTextDataModule(test=inputs, **sizes), trainer()) == alone
    assert 128 < max(rows * (length + 32) for rows, length in shapes) <= 128 + 32
