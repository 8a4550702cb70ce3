"""Source and target languages, and Marian's tokenizer for each."""

import copy
from pathlib import Path

import pytest
import transformers
import yaml

from datamodules.batches import IGNORE, Kind
from metalm import MetalmError, Seq2SeqLM, TextToTextDataModule
from metalm.cli.main import main
from tests import tiny, tiny_tasks
from tests.conformance.architectures import ARCHITECTURES, LANGUAGES, publish, tokenizer
from tests.training import trainer

PAIR = {"text": "the ferry left", "label": "at dawn"}


def published(kind, folder):
    return publish(next(each for each in ARCHITECTURES if each.tokenizer == kind), folder, tied=True)


def rows_of(data):
    """The tokens of the first input and of its target."""
    batch = next(iter(data.val_dataloader()))
    return batch.input_ids[0, batch.kinds[0] != Kind.PADDING].tolist(), batch.labels[
        0, batch.labels[0] != IGNORE
    ].tolist()


@pytest.mark.parametrize("kind", LANGUAGES)
def test_rows_have_the_codes_that_transformers_gives_them(kind):
    target, source = LANGUAGES[kind]  # The other way round from the tokenizer's own.
    own = copy.deepcopy(tokenizer(kind))
    data = TextToTextDataModule(validation=[PAIR], tokenizer=own, source_language=source, target_language=target)
    found = rows_of(data)
    own.src_lang, own.tgt_lang = source, target
    expected = own(PAIR["text"], text_target=PAIR["label"])
    assert found == (expected.input_ids, expected.labels)


def test_languages_from_yaml_reach_the_exports_tokenizer_and_generation(tmp_path):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", [PAIR])
    data = {"train": pairs, "validation": pairs, "seq_len": 16, "target_len": 8}
    data |= {"source_language": "de_DE", "target_language": "fr_XX"}
    config = {
        "model": {"class_path": "metalm.Seq2SeqLM", "init_args": {"name_or_path": published("mbart50", "base")}},
        "data": {"class_path": "metalm.TextToTextDataModule", "init_args": data},
        "trainer": {"run_name": "french", "accelerator": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    main(["fit", "--config", "run.yaml"])
    main(["export", "runs/french/checkpoints/best.ckpt", "export"])
    own = transformers.AutoTokenizer.from_pretrained("export")
    inputs = own("the ferry", return_tensors="pt")
    written = transformers.AutoModelForSeq2SeqLM.from_pretrained("export").generate(**inputs)
    assert own.convert_ids_to_tokens([inputs.input_ids[0, 0], written[0, 1]]) == ["de_DE", "fr_XX"]


@pytest.mark.parametrize("kind", LANGUAGES)
@pytest.mark.parametrize(("given", "missing"), [("source", "target"), ("target", "source")])
def test_a_language_that_nobody_chose_is_refused(kind, given, missing):
    own = copy.deepcopy(tokenizer(kind))
    own.tgt_lang = None
    data = TextToTextDataModule([PAIR], tokenizer=own, **{f"{given}_language": LANGUAGES[kind][0]})
    with pytest.raises(MetalmError, match=f"Set data.{missing}_language to"):
        data.describe()
    data.replace(order=2).describe()  # As in a resumed run, which keeps its batches.


def test_mbart_starts_its_decoder_with_the_configured_token_also_after_saving():
    languages = {"source_language": "en_XX", "target_language": "de_DE"}
    module = Seq2SeqLM(published("mbart", "base"), config={"decoder_start_token_id": 7}, generate=False)
    runner = trainer(max_steps=1)
    runner.fit(module, TextToTextDataModule([PAIR], seq_len=16, target_len=8, validation_fraction=0, **languages))
    runner.save_checkpoint("last.ckpt")
    module.export("export")
    assert transformers.GenerationConfig.from_pretrained("export").decoder_start_token_id == 7
    starts = []
    for each in (module, Seq2SeqLM("export", generate=False), Seq2SeqLM.load_from_checkpoint("last.ckpt")):
        each.model.register_forward_pre_hook(lambda _, a, k: starts.append(k["decoder_input_ids"]), with_kwargs=True)
        trainer().validate(each, TextToTextDataModule(validation=[PAIR]), verbose=False)
        assert starts[-1][0, 0] == 7


@pytest.mark.parametrize(("kind", "message"), [("mbart", "Did you mean 'de_DE'"), ("t5", "has no language codes")])
def test_a_code_that_the_tokenizer_lacks_is_refused(kind, message):
    with pytest.raises(MetalmError, match=message):
        TextToTextDataModule(validation=[PAIR], tokenizer=tokenizer(kind), target_language="de").describe()


@pytest.mark.parametrize(
    "text", [">>deu<< the ferry left Oban", "  die Fähre \t verließ  den Hafen ", "ﬁve 東京 gulls: | circled"]
)
def test_marian_splits_inputs_and_targets_as_its_own_tokenizer_does(text):
    own = tokenizer("marian")
    expected = own(text, text_target=text)
    assert expected.input_ids != expected.labels
    data = TextToTextDataModule(validation=[{"text": text, "label": text}], tokenizer=own)
    assert rows_of(data) == (expected.input_ids, expected.labels)


def test_marian_is_trained_again_from_its_checkpoint_and_exported_with_its_tokenizer():
    def data():
        return TextToTextDataModule(tiny_tasks.examples(), [PAIR], seq_len=32, target_len=8)

    run = trainer(max_steps=1)
    run.fit(Seq2SeqLM(published("marian", "base")), data())
    run.save_checkpoint("last.ckpt")
    module = Seq2SeqLM.load_from_checkpoint("last.ckpt")
    trainer(max_steps=1).fit(module, data())
    module.export("export")
    own = transformers.AutoTokenizer.from_pretrained("export")
    assert own("the ferry", text_target="die Fähre") == tokenizer("marian")("the ferry", text_target="die Fähre")
