"""Tiny encoders and encoder-decoders without dropout, their tokenizers, and examples for them."""

import functools
import random
import string

from tests import tiny

WORDS = tiny.WORDS[:-3]
_LETTERS = string.ascii_letters + string.digits + string.punctuation.translate({ord(char): None for char in "<{}"})
_BERT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 130,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.2,  # So that the outputs differ from text to text.
}
_BART = {"d_model": 32, "dropout": 0.0, "max_position_embeddings": 128, "init_std": 0.5, "forced_eos_token_id": None}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 64}
CONFIGS = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1},
    "distilbert": {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2, "initializer_range": 0.2},
    "gpt2": tiny.CONFIGS["gpt2"],
    "t5": {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0},
    "bart": _BART,
}
# For each task: the module, its data module, the auto class, the usual model type and the data's settings.
TASKS = {
    "masked_lm": ("MaskedLM", "MaskedLMDataModule", "MaskedLM", "roberta", {}),
    "text_to_text": ("Seq2SeqLM", "TextToTextDataModule", "Seq2SeqLM", "t5", {"target_len": 8, "buckets": 2}),
    "classification": ("SequenceClassifier", "ClassificationDataModule", "SequenceClassification", "bert", {}),
}


def examples(count=24, seed=0, max_words=12):
    """Each has a text, a second text, a label, several tags, a score, a target and a source."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [
        {
            "text": words(max_words),
            "other": words(max_words),
            "label": ["no", "yes"][index % 2],
            "tags": [name for bit, name in enumerate(["log", "sea", "bird"]) if index >> bit & 1],
            "score": rng.randint(0, 10) / 2,
            "target": words(4),
            "source": rng.choice(["ferry", "salt marsh"]),
        }
        for index in range(count)
    ]


@functools.cache
def tokenizer(model_type):
    from transformers import BertTokenizer, RobertaTokenizer, T5Tokenizer

    if model_type in ("bert", "distilbert"):
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *_LETTERS, *(f"##{c}" for c in _LETTERS)]
        return BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, do_lower_case=False)
    if model_type in ("t5", "t5 with sentinels"):
        pieces = [(f"▁{word}", -1.0) for word in WORDS] + [(char, -5.0) for char in "▁" + _LETTERS]
        sentinels = [(f"<extra_id_{number}>", 0.0) for number in reversed(range(100 * (model_type != "t5")))]
        vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *pieces, *sentinels]
        return T5Tokenizer(vocab=vocab, extra_ids=len(sentinels))
    if model_type == "gpt2":
        return tiny.tokenizer()
    import json

    model = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *model["vocab"], "<mask>"]
    merges = [tuple(merge) for merge in model["merges"]]
    return RobertaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)


def save_model(folder, task, model_type=None, **overrides):
    import torch
    import transformers

    auto_class, usual = TASKS[task][2:4]
    model_type = model_type or usual
    own = tokenizer(model_type)
    special = {"vocab_size": len(own), "pad_token_id": own.pad_token_id}
    special |= {"bos_token_id": own.bos_token_id, "eos_token_id": own.eos_token_id}
    special |= {"decoder_start_token_id": 0} if model_type == "t5" else {}
    config = transformers.AutoConfig.for_model(model_type, **(CONFIGS[model_type] | special | overrides))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        getattr(transformers, f"AutoModelFor{auto_class}").from_config(config).save_pretrained(folder)
    own.save_pretrained(folder)
    return str(folder)


def save_t5_with_sentinels(folder):
    own = tokenizer("t5 with sentinels")
    save_model(folder, "text_to_text", vocab_size=len(own))
    own.save_pretrained(folder)
    return str(folder)


def arguments(folder, task, **data):
    """What `tests.distributed.fits.fit` takes beside the Trainer's settings, with the files written to `folder`."""
    module, data_module, _, _, settings = TASKS[task]
    splits = {"train": examples(40), "validation": examples(7, seed=1), "test": examples(9, seed=2)}
    if task == "masked_lm":
        splits["test"] = [row | {"text": row["text"] + " <mask>"} for row in splits["test"]]
    files = {split: tiny.write_jsonl(folder / f"{split}.jsonl", rows) for split, rows in splits.items()}
    targets = {"target_template": "{target}"} if task == "text_to_text" else {}
    if task == "classification" and not data.get("regression"):
        # The saved head has no names for its classes, so scoring it needs them listed.
        targets = {"labels": ["bird", "log", "sea"] if data.get("multi_label") else ["no", "yes"]}
    outputs = {"num_labels": 1} if data.get("regression") else {}
    return {
        "task": (module, data_module),
        "model": {"name_or_path": save_model(folder / task, task, **outputs)},
        "data": files | {"seq_len": 32, "batch_size": 4} | settings | targets | data,
    }


def build(task, model, data):
    """The module and the data module for `arguments`."""
    import metalm

    module = getattr(metalm, task[0])(**{"learning_rate": 1e-3, "warmup_steps": 0} | model)
    return module, getattr(metalm, task[1])(**{"tokenizer": model["name_or_path"]} | data)


def predict(task, model, data, trainer):
    """A job for `run_jobs`."""
    import metalm
    from metalm.predictions import predict

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return predict(*build(task, model, data), metalm.Trainer(**quiet | trainer))


def experiment_loss(model, module, data_module, data):
    """Run a short experiment here. Each arm's reported loss, and that of validating `real`'s last checkpoint."""
    import json
    from pathlib import Path

    import metalm
    from tests.training import trainer

    config = {
        "model": {"class_path": f"metalm.{module}", "init_args": model | {"learning_rate": 1e-2}},
        "data": {"class_path": f"metalm.{data_module}", "init_args": data},
        "trainer": {"max_steps": 2, "accelerator": "cpu", "logger": False, "enable_progress_bar": False},
        "arms": {"absent": "absent", "real": "real"},
        "seeds": [0],
    }
    Path("study.yaml").write_text(json.dumps(config))
    arms = metalm.experiment("study.yaml").data["arms"]
    last = getattr(metalm, module).load_from_checkpoint(sorted(Path().glob("**/real/seed-0/**/step*.ckpt"))[-1])
    (validated,) = trainer().validate(last, getattr(metalm, data_module)(**data), verbose=False)
    return {name: arm["loss"][0] for name, arm in arms.items()} | {"real, validated": validated["val/loss"]}


def comparable(weights):
    """Without attention's key biases: their true gradient is zero, and AdamW turns its rounding into whole steps."""
    return {name: weight for name, weight in weights.items() if not name.endswith("key.bias")}


def assert_same_fit(result, reference):
    from tests.distributed.fits import assert_same_run

    assert_same_run(*(run | {"weights": comparable(run["weights"])} for run in (result, reference)), tolerance=1e-4)


def assert_same_outputs(outputs, expected):
    import pytest

    assert [output.keys() for output in outputs] == [output.keys() for output in expected]
    for output, wanted in zip(outputs, expected, strict=True):
        assert all(output[name] == pytest.approx(wanted[name], abs=1e-4) for name in wanted), (output, wanted)
