"""The README of an export: its metadata, how it was trained, what it scored, and how to use it without metalm."""

import dataclasses
import importlib.metadata
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning as L
import torch
import yaml

from datamodules.description import DataDescription, Usage
from datamodules.redaction import shareable
from lightning_modules.devices import needs_fixed_shapes
from lightning_modules.saving.checkpoint import Trained
from lightning_modules.settings import Settings

_NEW_TOKENS = 24
_SCORE = re.compile(r"(val|test)/[\w /+.-]+")
_PIPELINES = {"causal_lm": "text-generation", "masked_lm": "fill-mask", "classification": "text-classification"}
_GENERATING_TASKS = ("causal_lm", "text_to_text")
_TRAINING_SETTINGS = (
    *("name_or_path", "config", "optimizer", "learning_rate", "weight_decay", "schedule", "lr_scheduler"),
    *("warmup_steps", "lora"),
)
_DATA_SETTINGS = ("task", "seq_len", "target_len", "input_template", "target_language", "label_names", "multi_label")
_METADATA_SETTINGS = ("keys", "probability", "condition", "dropout", "train_on", "leave_out", "cooldown", "transforms")
_TAGS = (
    "**Tags inside the text are not rebuilt here.** A key that marks spans (local metadata, such as `html`) "
    "was written as tags in the text. For a text with such spans, this code does not give the tokens of training. "
    "Leave those keys out of `metadata`."
)
_QUANTIZED = (
    "The base model was quantised. These are its quantised weights restored to float32, with any adapters merged in. "
    "They compute what the quantised model did, and so differ a little from the base model's. "
    "Quantising them again would round away what the adapters learnt."
)
_ALSO_VERSION_4 = "transformers 4.57 reads them too, if it knows the architecture."
_NOT_VERSION_4 = "**Use transformers 5.** Version 4 has no way to describe this model, and would load another."
_USES = {
    "causal_lm": [
        f"output = model.generate(**inputs, max_new_tokens={_NEW_TOKENS}, do_sample=False)",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ],
    "text_to_text": ["print(tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True))"],
    "masked_lm": ["logits = model(**inputs).logits"],
    "classification": ["print(dict(zip(model.config.id2label.values(), model(**inputs).logits[0].tolist())))"],
}


def with_outcome(data: DataDescription, trainer: L.Trainer | None) -> DataDescription:
    """The description, with how far the trainer has trained on it and its latest scores, if it has trained."""
    if trainer is None or trainer.state.fn != "fit" or not trainer.global_step:
        return data
    cursor = getattr(trainer.datamodule, "cursor", None)  # type: ignore[attr-defined]
    scores = {name: float(value) for name, value in trainer.callback_metrics.items() if _SCORE.fullmatch(name)}
    outcome = {
        "steps": trainer.global_step,
        "text_tokens": cursor.text_tokens if cursor else 0,
        "devices": f"{trainer.world_size} x {trainer.strategy.root_device.type.upper()}",
        "precision": str(trainer.precision),
        "scores": {name: score for name, score in scores.items() if math.isfinite(score)},
    }
    return dataclasses.replace(data, outcome=outcome)


def model_card(trained: Trained, adapters: Mapping[str, Any] | None, suits_version_4: bool) -> str:
    """`adapters` describes the base model, if the export holds adapters alone."""
    settings, data = trained.settings, trained.data
    usage = data.usage()
    base = settings.name_or_path if settings.pretrained else None
    is_on_hub = base is not None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base) and not Path(base).exists()
    header: dict[str, Any] = {"library_name": "transformers" if adapters is None else "peft", "tags": ["metalm"]}
    if data.task in _PIPELINES:
        header["pipeline_tag"] = _PIPELINES[data.task]
    if is_on_hub:
        header["base_model"] = base
    origin = f"from `{base}`" if is_on_hub else "from a pretrained model" if base else "from scratch"
    # Only the records say which keys are local, and those have no entry among the common values.
    may_have_tags = usage.takes_tags and set(data.metadata["keys"]) - set(data.common_values)
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        "# A model trained with metalm",
        f"It was trained {origin}, {usage.purpose}.",
        _QUANTIZED if settings.is_quantized else "",
        *_metadata_section(trained, usage),
        "## Training",
        *_outcome(data.outcome),
        _fenced("yaml", yaml.safe_dump(_shown_settings(settings, data), sort_keys=False, allow_unicode=True)),
        "`metalm.json` has all of the data's settings.",
        "## Using it",
        f"This code needs transformers alone, and gives the tokens of training. {usage.note}",
        _TAGS if may_have_tags else "",
        _fenced("python", usage.code),
        _fenced("python", _running(trained.auto_class, data, usage, adapters)),
        _versions(suits_version_4, has_adapters=adapters is not None),
    ]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _metadata_section(trained: Trained, usage: Usage) -> list[str]:
    """Keys, values and the model's output are the user's text, so all of them stand in fenced blocks."""
    if not usage.prefix:
        return []
    parts = ["## Metadata", "The model reads its metadata as a prefix before the text:", _fenced("text", usage.prefix)]
    lines = []
    for key, shares in trained.data.common_values.items():
        if shares:
            lines += [_quoted(key), *(f"{share:6.0%}  {_quoted(value)}" for value, share in shares.items())]
    if lines:
        parts += ["These were the commonest values, by their share of a sample of the training documents:"]
        parts += [_fenced("text", "\n".join(lines))]
    if usage.prompts and _can_generate(trained, usage.prompts):
        samples = zip(usage.metadata, _continuations(trained, usage.prompts), strict=True)
        parts += [f"This is what it writes after {_quoted(usage.text)}, decoded greedily, under the metadata shown:"]
        parts += [_fenced("text", "\n".join(f"{_quoted(values)}\n    {_quoted(text)}" for values, text in samples))]
    return parts


def _can_generate(trained: Trained, prompts: list[list[int]]) -> bool:
    """One rank writes the card, so the model must be whole. Nor is a sample worth compiling for."""
    model = trained.model
    is_whole = not any(hasattr(weight, "full_tensor") or weight.is_meta for weight in model.parameters())
    compiles = trained.settings.compile or needs_fixed_shapes(model.device)
    return is_whole and not compiles and max(map(len, prompts)) + _NEW_TOKENS <= trained.data.seq_len


def _continuations(trained: Trained, prompts: list[list[int]]) -> list[str]:
    """What the card's code prints."""
    model: Any = trained.model
    tokenizer = trained.data.load_decoder()
    options = {"max_new_tokens": _NEW_TOKENS, "max_length": None, "do_sample": False}
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        texts = []
        for prompt in prompts:
            ids = torch.tensor([prompt], device=model.device)
            output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
            texts.append(tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))
        return texts
    finally:
        for layer, was_training in modes.items():
            layer.training = was_training


def _outcome(outcome: Mapping[str, Any]) -> list[str]:
    if not outcome:
        return []
    tokens = f", on {outcome['text_tokens']:,} text tokens" if outcome["text_tokens"] else ""
    length = f"It took {outcome['steps']:,} steps{tokens}, with {outcome['devices']} at `{outcome['precision']}`."
    rows = [
        f"| `{name}` | {value:{',.0f' if value >= 1000 or value.is_integer() else '.4g'}} |"
        for name, value in sorted(outcome["scores"].items())
    ]
    if not rows:
        return [f"{length} It was not scored."]
    return [f"{length} Its latest scores were:", "\n".join(["| Metric | Value |", "|---|---|", *rows])]


def _shown_settings(settings: Settings, data: DataDescription) -> dict[str, Any]:
    of_model = shareable(dict(settings))
    of_data = {name: getattr(data, name) for name in _DATA_SETTINGS}
    if data.metadata["keys"]:
        of_data["metadata"] = {
            name: data.metadata[name] for name in _METADATA_SETTINGS if data.metadata.get(name) or name == "probability"
        }
    return {
        "model": {name: of_model[name] for name in _TRAINING_SETTINGS if of_model.get(name) is not None},
        "data": {name: value for name, value in of_data.items() if value},
    }


def _versions(suits_version_4: bool, has_adapters: bool) -> str:
    libraries = ["transformers", "tokenizers", *["peft"] * has_adapters]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)
    return f"These files were written with {versions}. {_ALSO_VERSION_4 if suits_version_4 else _NOT_VERSION_4}"


def _running(auto_class: str, data: DataDescription, usage: Usage, adapters: Mapping[str, Any] | None) -> str:
    lines = ["import torch"]
    if adapters is None:
        lines += [f"from transformers import {auto_class}", "", f"model = {auto_class}.from_pretrained(folder)"]
    else:
        lines += _loading_adapters(auto_class, data, adapters)
    use = [
        f"input_ids = torch.tensor([training_tokens(metadata, {usage.arguments})])",
        'inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}',
        *(line.replace("tokens=True", f"tokens={not data.allowed_special}") for line in _USES[data.task]),
    ]
    if not usage.metadata:
        return "\n".join([*lines, "metadata = {}", *use])
    return "\n".join([*lines, f"for metadata in {usage.metadata!r}:", *(f"    {line}" for line in use)])


def _loading_adapters(auto_class: str, data: DataDescription, adapters: Mapping[str, Any]) -> list[str]:
    generates = data.task in _GENERATING_TASKS
    imports = ["AutoConfig", auto_class]
    if generates:
        imports.append("GenerationConfig")
    lines = [
        "from peft import PeftModel",
        f"from transformers import {', '.join(imports)}",
        "",
        f"base = {adapters['base']!r}  # The base model's name on the Hub, or its folder.",
        f"config = AutoConfig.from_pretrained(base, **{adapters['config']!r})",
        f"model = {auto_class}.from_pretrained(base, config=config, ignore_mismatched_sizes=True)",
    ]
    if adapters["shapes"]:
        lines += [
            "# Make room for the added tokens. The folder holds these tensors whole.",
            "old_size = len(model.get_input_embeddings().weight)",
            "for owner in (model, model.config.get_text_config()):",
            '    for name in ("vocab_size", "decoder_vocab_size"):',
            "        if getattr(owner, name, None) == old_size:",
            f"            setattr(owner, name, {adapters['vocab_size']})",
            f"for name, shape in {adapters['shapes']!r}.items():",
            "    tensor = model.state_dict(keep_vars=True)[name]",
            "    tensor.data = tensor.new_zeros(shape)",
            "for layer in model.modules():",
            "    if isinstance(layer, torch.nn.Embedding):",
            "        layer.num_embeddings = len(layer.weight)",
            "    if isinstance(layer, torch.nn.Linear):",
            "        layer.out_features = len(layer.weight)",
        ]
    if generates:
        lines.append("model.generation_config = GenerationConfig.from_pretrained(folder)")
    return [*lines, "model = PeftModel.from_pretrained(model, folder)"]


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fenced(language: str, text: str) -> str:
    """The fence is longer than any run of backticks in the text, which holds the user's keys and labels."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
