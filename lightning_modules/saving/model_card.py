"""The README of an export: how it was trained, and how to use it without metalm."""

import importlib.metadata
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from datamodules.description import DataDescription
from datamodules.redaction import shareable
from lightning_modules.settings import Settings

if TYPE_CHECKING:
    pass

_PIPELINES = {"causal_lm": "text-generation", "masked_lm": "fill-mask", "classification": "text-classification"}
_TOKENS = (
    "Each label, each value, the end of the prefix and the text were tokenised apart. Tokenising them as one string "
    "gives other tokens, and a higher loss. This code needs transformers alone."
)
_OF_TASK = {
    "span_corruption": " Spans of the text were replaced by `<extra_id_0>`, `<extra_id_1>` and so on, to be filled in.",
    "causal_lm": " A whole document was followed by the EOS token.",
    "text_to_text": " The text is `input_template`, from the settings below, with its fields filled in.",
}
_GENERATING_TASKS = ("causal_lm", "text_to_text")
_TAGGED_TASKS = ("causal_lm", "masked_lm")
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
_CHAT_TOKENS = (
    "The model was trained on the assistant's turns of conversations. Its chat template takes `metadata`, a dict with "
    "a value for any of the keys in the settings below, and gives the tokens of training. It refuses a value that it "
    "cannot write as training did, such as one to be hashed. This code writes those too. Write dates as 2021-04-03. "
    "In training, a turn's text that spelt a control token stayed text."
)
_CHAT_INPUT = """messages = [{"role": "user", "content": "When does the ferry leave?"}]
input_ids = torch.tensor([training_tokens({}, messages, add_generation_prompt=True)])"""
_TEXT_INPUT = 'input_ids = torch.tensor([training_tokens({}, "The ferry")])'
_GENERATE = """output = model.generate(input_ids=input_ids, attention_mask=torch.ones_like(input_ids){})
print(tokenizer.decode(output[0], skip_special_tokens=True))"""
_USES = {
    "causal_lm": _GENERATE.format(", max_new_tokens=20"),
    "text_to_text": _GENERATE.format(""),
    "masked_lm": "logits = model(input_ids=input_ids).logits",
    "classification": "logits = model(input_ids=input_ids).logits[0]\n"
    "print(dict(zip(model.config.id2label.values(), logits.tolist())))",
}


def model_card(
    auto_class: str,
    settings: Settings,
    data: DataDescription,
    adapters: Mapping[str, Any] | None,
    suits_version_4: bool,
) -> str:
    """`adapters` describes the base model, if the export holds adapters alone."""
    base = settings.name_or_path if settings.pretrained else None
    is_on_hub = base is not None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base) and not Path(base).exists()
    header: dict[str, Any] = {"library_name": "transformers" if adapters is None else "peft", "tags": ["metalm"]}
    if data.task in _PIPELINES:
        header["pipeline_tag"] = _PIPELINES[data.task]
    if is_on_hub:
        header["base_model"] = base
    settings_files = "`metalm.json` has all of the data's."
    if data.task in _GENERATING_TASKS:
        settings_files += " `generation_config.json` has those of generation."
    parts = [f"---\n{yaml.safe_dump(header)}---", "# A model trained with metalm"]
    if settings.is_quantized:
        parts.append(_QUANTIZED)
    # The card's code then differs from training. Only the records say which keys are local.
    may_have_tags = data.metadata["keys"] and data.task in _TAGGED_TASKS and data.objective is None
    parts += [
        "## The tokens of training",
        _CHAT_TOKENS if data.objective == "chat" else _TOKENS + _OF_TASK.get(data.objective or data.task, ""),
        *([_TAGS] if may_have_tags else []),
        _fenced("python", data.usage_snippet()),
        "## Running it",
        _versions(suits_version_4, has_adapters=adapters is not None),
        _fenced("python", _running(auto_class, data, adapters)),
        "## Settings",
        settings_files,
        _fenced("yaml", yaml.safe_dump(_shown_settings(settings, data), sort_keys=False, allow_unicode=True)),
    ]
    return "\n\n".join(parts) + "\n"


def _versions(suits_version_4: bool, has_adapters: bool) -> str:
    libraries = ["transformers", "tokenizers", *["peft"] * has_adapters]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)
    return f"These files were written with {versions}. {_ALSO_VERSION_4 if suits_version_4 else _NOT_VERSION_4}"


def _running(auto_class: str, data: DataDescription, adapters: Mapping[str, Any] | None) -> str:
    lines = ["import torch"]
    if adapters is None:
        lines += [f"from transformers import {auto_class}", "", f"model = {auto_class}.from_pretrained(folder)"]
    else:
        lines += _loading_adapters(auto_class, data, adapters)
    lines += [_CHAT_INPUT if data.objective == "chat" else _TEXT_INPUT, _USES[data.task]]
    if data.allowed_special:
        lines[-1] = lines[-1].replace("skip_special_tokens=True", "skip_special_tokens=False")
    return "\n".join(lines)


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


def _shown_settings(settings: Settings, data: DataDescription) -> dict[str, Any]:
    names = ("task", "seq_len", "target_len", "input_template", "target_language", "label_names", "multi_label")
    shown = {name: getattr(data, name) for name in names}
    shown["metadata"] = {name: value for name, value in data.metadata.items() if value not in (None, "", [], {})}
    return {
        "model": {name: value for name, value in shareable(dict(settings)).items() if value is not None},
        "data": {name: value for name, value in shown.items() if value},
    }


def _fenced(language: str, text: str) -> str:
    """The fence is longer than any run of backticks in the text, which holds the user's keys and labels."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
