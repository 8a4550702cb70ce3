"""Recognise plain documents that are conversations which someone has templated."""

import re
from collections.abc import Sequence

# What opens the assistant's turn in ChatML, Llama, Gemma, Mistral, Phi, Zephyr, DeepSeek, Alpaca and Vicuna.
_ASSISTANT = re.compile(
    r"<\|im_start\|>assistant|<\|start_header_id\|>assistant|<start_of_turn>model|\[/INST\]|<\|assistant\|>"
    r"|<｜Assistant｜>|### ?(?:Response|Assistant):|^Assistant:|\bASSISTANT:",
    re.MULTILINE,
)
# Articles about chat models quote their formats.
_LEAST_SHARE = 0.25


def chat_marker(texts: Sequence[str]) -> str | None:
    """What shows that these texts are conversations, if many of them are.

    >>> chat_marker(["[INST] Which way? [/INST] North.", "The ferry left."]), chat_marker(["The ferry left."])
    ('[/INST]', None)
    """
    markers = [found[0] for found in map(_ASSISTANT.search, texts) if found]
    return markers[0] if markers and len(markers) >= _LEAST_SHARE * len(texts) else None
