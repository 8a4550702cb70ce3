"""What plain transformers gives for one text at a time."""

import functools

import torch
from transformers import AutoModelForCausalLM

from tests import tiny

ITEMS = [
    {"id": "a", "query": "the ferry left Oban at", "choices": ["dawn", "dawn and gulls", "salt marsh"], "gold": 0},
    {"id": "b", "query": "the ferry left Oban at dawn and", "choices": ["keeper wrote", "gulls circled"], "gold": 1},
    {"id": "c", "query": "keeper wrote", "choices": ["ledger", "café 東京", "over", "the"], "gold": 1},
    {"id": "d", "query": "gulls circled over salt", "choices": ["the ferry", "marsh"], "gold": 1},
    {"id": "e", "query": "while", "choices": ["at dawn the keeper wrote", "Oban"], "gold": 0},
]


@functools.cache
def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval()


def encode(text):
    return tiny.tokenizer().encode(text)


def token_losses(folder, tokens):
    """The loss of each token but the first."""
    ids = torch.tensor([tokens])
    with torch.no_grad():
        logits = plain_model(folder)(ids).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none")


def nats(folder, context, continuation, prefix=""):
    """After BOS, the prefix with its space, and the context."""
    opening = [0, *encode(prefix), *encode(" ")] if prefix else [0]
    targets = len(encode(context + continuation)) - len(encode(context))
    return float(token_losses(folder, opening + encode(context + continuation))[-targets:].sum())
