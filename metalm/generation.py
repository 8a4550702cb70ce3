"""Generate under given metadata, in exactly the format of training."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from callbacks.generation import Writer
from datamodules.errors import MetalmError
from datamodules.metadata.config import trained_format
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.chat.prefix import chat_template
from lightning_modules.causal_lm import CausalLM
from metalm.models import open_model, stored_description


def generate(
    model: str | Path | CausalLM,
    metadata: dict[str, Any] | None = None,
    prompt: str = "",
    *,
    messages: list[dict[str, Any]] | None = None,
    tools: list[dict[str, Any]] | None = None,
    documents: list[dict[str, Any]] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    announce: Sequence[str] = (),
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_p: float = 1.0,
    guidance: float = 1.0,
    seed: int = 0,
    device: str | None = None,
) -> str:
    """Give the text that a model writes after the prompt, under this metadata.

    Example:
        ```python
        print(metalm.generate("distilbert/distilgpt2", {}, "Today", max_new_tokens=20))
        ```

    Args:
        model: A checkpoint, an export, a Hub name or a module. One that metalm did not train gets the default format.
        metadata: Global values by key, as a record would hold them.
        prompt: The start of the text or, for a model that was trained on conversations, the user's turn.
        messages: A conversation to answer, in the model's chat template. The prompt, if any, is its last turn.
        tools: The JSON schemas of the tools that the model may call.
        documents: Sources for the chat template, each with a `title` and a `text`.
        chat_template_kwargs: The chat template's other variables, such as `{"enable_thinking": False}`.
        announce: Local keys to announce in the prefix, which asks the model for their tags.
        max_new_tokens: The longest text.
        temperature: 0 takes the likeliest token each time.
        top_p: Sample among the likeliest tokens that make up this share.
        guidance: Classifier-free guidance. 1 is none, and more pushes away from what is likely without metadata.
        seed: The same seed gives the same text.
        device: Where to run, such as `cuda`. By default a module runs on the GPU of its last run, or else where it is.
    """
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise MetalmError(f"There is no device {device!r} here. Leave it out, or see metalm doctor.") from error
    module = open_model(model, "causal_lm").to(device)
    module.require_trained()
    stored = stored_description(module) or {"metadata": {"keys": list(metadata or ())}, "seq_len": 512}
    config = trained_format(stored)
    vocabulary = Vocabulary(module.default_tokenizer(), config.special_tokens)
    context = {"tools": tools, "documents": documents, "chat_template_kwargs": chat_template_kwargs}
    is_chat = bool(messages) or any(context.values()) or stored.get("objective") == "chat"
    if is_chat and not vocabulary.tokenizer.chat_template:
        raise MetalmError("The model has no chat template. Give a prompt in place of the messages.")
    if is_chat and not messages and not prompt:
        raise MetalmError("The model was trained on conversations. Give the user's turn as the prompt, or messages.")
    turns = list(messages or ())
    if prompt:
        turns.append({"role": "user", "content": prompt})
    template = chat_template(vocabulary) if is_chat else None
    writer = Writer(module.model, vocabulary, config, stored["seq_len"], template)
    with contextlib.nullcontext() if device else module.on_run_device():
        return writer.write(
            metadata or {},
            {"messages": turns, **context} if is_chat else prompt,
            announce=announce,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            guidance=guidance,
            seed=seed,
        )
