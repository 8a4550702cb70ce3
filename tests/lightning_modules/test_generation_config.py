"""One generation config, in step with training, in the module, its checkpoint and its export."""

import json
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models

import metalm
from metalm import CausalLM, MetalmError, Seq2SeqLM, TextToTextDataModule
from metalm.cli.main import main
from tests import tiny, tiny_tasks
from tests.lightning_modules.runs import small_data
from tests.training import trainer

PAIRS = [{"text": "the ferry left", "label": "gulls circled"}, {"text": "at dawn", "label": "over salt marsh"}]


def publish_generation(folder, **settings):
    path = Path(folder, "generation_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"_from_model_config": False} | settings))
    return folder


def everywhere(module, data, names):
    """These settings after a fit, which must be the same in the module, its checkpoint and their exports."""
    run = trainer(max_steps=1, limit_val_batches=0)
    run.fit(module, data)
    run.save_checkpoint("last.ckpt")
    loaded = type(module).load_from_checkpoint("last.ckpt")
    module.export("export")
    loaded.export("of_checkpoint")
    configs = [module.model.generation_config, loaded.model.generation_config]
    configs += [transformers.GenerationConfig.from_pretrained(folder) for folder in ("export", "of_checkpoint")]
    first, *others = ({name: getattr(config, name) for name in names} for config in configs)
    assert others == [first] * 3
    return first


def test_a_base_models_sampling_and_stop_tokens_stay_and_its_lengths_go(tmp_path):
    own = {"eos_token_id": [0, 9], "do_sample": True, "temperature": 0.6}
    base = publish_generation(tiny.save_causal_lm(tmp_path / "base"), min_length=20, max_new_tokens=3, **own)
    expected = own | {"min_length": None, "max_new_tokens": None, "max_length": 64}
    assert everywhere(CausalLM(base), small_data(), expected) == expected


def test_the_token_that_ended_documents_in_training_stops_generation(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base", bos_token_id=8, eos_token_id=9)
    expected = {"bos_token_id": 0, "eos_token_id": [0, 9], "pad_token_id": 0}
    assert everywhere(CausalLM(base), small_data(), expected) == expected


def test_choices_and_edits_win_and_stay_with_an_export(gpt2):
    module = CausalLM(gpt2, generation={"max_new_tokens": 5, "repetition_penalty": 1.5})
    module.model.generation_config.eos_token_id = 7
    expected = {"max_new_tokens": 5, "repetition_penalty": 1.5, "eos_token_id": 7}
    assert everywhere(module, small_data(), expected) == expected
    again = CausalLM("export", generation={"max_new_tokens": 6})
    assert everywhere(again, small_data(), expected) == expected | {"max_new_tokens": 6}


def test_an_edit_of_what_was_chosen_stays_with_a_checkpoint_and_an_export(gpt2):
    module = CausalLM(gpt2, generation={"no_repeat_ngram_size": 3, "repetition_penalty": 1.5})
    module.model.generation_config.no_repeat_ngram_size = None
    module.model.generation_config.repetition_penalty = 1.1
    expected = {"no_repeat_ngram_size": None, "repetition_penalty": 1.1}
    assert everywhere(module, small_data(), expected) == expected
    replaced = CausalLM.load_from_checkpoint("last.ckpt", generation={"repetition_penalty": 2.0})
    assert replaced.model.generation_config.repetition_penalty == 2.0
    assert everywhere(CausalLM("export"), small_data(), expected) == expected


@pytest.mark.parametrize(
    ("generation", "message"),
    [
        ({"num_beam": 2}, "Did you mean 'num_beams'"),
        ({"temperature": 0.5}, "temperature.*\nMend it in model.generation"),
    ],
)
def test_what_could_not_be_saved_is_refused_at_the_start(gpt2, generation, message):
    with pytest.raises(MetalmError, match=message):
        CausalLM(gpt2, generation=generation)


@pytest.mark.slow
def test_a_summarisers_lengths_do_not_override_what_was_learnt(tmp_path):
    base = tiny_tasks.save_model(tmp_path / "base", "text_to_text", "bart", init_std=0.02)
    module = Seq2SeqLM(publish_generation(base, min_length=20, num_beams=4, forced_bos_token_id=9), learning_rate=1e-2)
    data = TextToTextDataModule(PAIRS, PAIRS, seq_len=8, target_len=24, rows="longest", batch_size=4)
    run = trainer(max_steps=60)
    run.fit(module, data)
    assert run.callback_metrics["val/exact_match"] == 1
    module.export("export")
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    written = transformers.AutoModelForSeq2SeqLM.from_pretrained("export").generate(
        **tokenizer("at dawn", return_tensors="pt")
    )
    assert written[0, 1:].tolist() == tokenizer(text_target="over salt marsh").input_ids


@pytest.mark.slow
def test_yaml_sets_what_validation_and_the_export_use(tmp_path):
    base = tiny_tasks.save_model(tmp_path / "base", "text_to_text")
    tokenizer = tiny_tasks.tokenizer("t5")
    # Nothing but "salt" may be written, and just once.
    banned = [token for token in range(len(tokenizer)) if token != tokenizer("salt").input_ids[0]]
    generation = {"suppress_tokens": banned, "max_new_tokens": 1}
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"text": "the ferry", "label": "salt"}])
    config = {
        "model": {"class_path": "metalm.Seq2SeqLM", "init_args": {"name_or_path": base, "generation": generation}},
        "data": {"class_path": "metalm.TextToTextDataModule", "init_args": {"train": pairs, "validation": pairs}},
        "trainer": {"run_name": "salt", "accelerator": "cpu", "callbacks": ["metalm.Export"]},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    main(["fit", "--config", "run.yaml"])
    scores = trainer().validate(Seq2SeqLM("runs/salt/export"), TextToTextDataModule(validation=pairs), verbose=False)
    assert scores[0]["val/exact_match"] == 1


def test_a_prompt_is_not_repeated_when_generation_stops_inside_a_character(tmp_path):
    pieces = ["</s>", *"tide", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    base = tiny.save_causal_lm(tmp_path / "base")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(base)
    module = CausalLM(base)
    first_byte = pieces.index(f"<0x{'汐'.encode()[0]:02X}>")
    module.model.generation_config.sequence_bias = [[[first_byte], 100.0]]
    with torch.no_grad():
        assert metalm.generate(module, prompt="tide潮", temperature=0, max_new_tokens=1) == "\N{REPLACEMENT CHARACTER}"
