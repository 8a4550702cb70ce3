"""Conversations, chat templates in the styles that models use, and a naive reference for their tokens."""

import copy
import functools
import random

from tests import tiny

WORDS = tiny.WORDS
_CHATML = "{%% for m in messages %%}{{ '<|im_start|>' + m.role + '\\n' }}%s{%% endfor %%}%s"
_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
_TURN = "{{ m.content + '<|im_end|>\\n' }}"
_MARKED = (
    f"{{% if m.role == 'assistant' %}}{{% generation %}}{_TURN}{{% endgeneration %}}{{% else %}}{_TURN}{{% endif %}}"
)
# For each: the template, what comes before the assistant's content, and what ends it.
TEMPLATES = {
    "chatml": (_CHATML % (_TURN, _PROMPT), "assistant\n", "<|im_end|>"),
    "generation marks": (_CHATML % (_MARKED, _PROMPT), "assistant\n", "<|im_end|>"),
    "bos and trim": (
        "{{ bos_token }}" + _CHATML % ("{{ m.content | trim + '<|im_end|>' }}", _PROMPT),
        "assistant\n",
        "<|im_end|>",
    ),
    "words": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + ' ' + eos_token }}"
        "{% elif m.role == 'system' %}{{ m.content + '\\n' }}"
        "{% else %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}",
        "[/INST]",
        "<|endoftext|>",
    ),
}


def conversations(count=24, seed=0, max_rounds=3, max_words=6):
    rng = random.Random(seed)

    def turn(role):
        return {"role": role, "content": " ".join(rng.choices(WORDS[:-2], k=rng.randint(1, max_words)))}

    return [
        {
            "messages": [turn(role) for role in ["user", "assistant"] * rng.randint(1, max_rounds)],
            "source": rng.choice(["ferry", "salt marsh"]),
            "url": f"https://example.org/{index}",
        }
        for index in range(count)
    ]


@functools.cache
def tokenizer(template="chatml", kind="bytes"):
    """`bytes` is as GPT-2's. `pieces` is as Llama 2's, which puts a space before the first word of a text."""
    own = copy.deepcopy(tiny.tokenizer()) if kind == "bytes" else _pieces()
    own.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    own.add_tokens(["<think>", "</think>"])
    own.chat_template = TEMPLATES[template][0] if template in TEMPLATES else template
    return own


def _pieces():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=260,
        special_tokens=["<unk>", "<|endoftext|>"],
        initial_alphabet=["\n", *map(chr, range(33, 127))],
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), "[INST] [/INST] url: Title: | ||| user assistant"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|endoftext|>", eos_token="<|endoftext|>")


def save_model(folder, template="chatml", model_type="llama"):
    own = tokenizer(template)
    lengths = {"n_positions" if model_type == "gpt2" else "max_position_embeddings": 256}
    tiny.save_causal_lm(folder, model_type, vocab_size=len(own), **lengths)
    own.save_pretrained(folder)
    return str(folder)


def reference(own, messages, before="assistant\n", end="<|im_end|>", **options):
    """transformers' tokens, and for each whether it is a target: from after `before` to the end of `end`."""
    text = own.apply_chat_template(messages, tokenize=False, **options)
    encoded = own(text, add_special_tokens=False, return_offsets_mapping=True)
    spans = []
    start = text.find(before)
    while start >= 0 and end in text[start:]:
        start += len(before)
        spans.append((start, text.index(end, start) + len(end)))
        start = text.find(before, start)
    is_target = [any(a < stop and b > start for start, stop in spans) for a, b in encoded["offset_mapping"]]
    return encoded["input_ids"], is_target


def examples_of(loader):
    """Each example's tokens and whether each is a target, in the order of its split."""
    found = {}
    for batch in loader:
        indices = iter(batch.info.examples.tolist())
        for ids, segments, labels in zip(batch.input_ids, batch.segment_ids, batch.labels, strict=True):
            for segment in range(1, int(segments.max()) + 1):
                own = segments == segment
                *is_target, predicts_beyond = (labels[own] != -100).tolist()
                assert not predicts_beyond
                found[next(indices)] = (ids[own].tolist(), [False, *is_target])
    return [found[index] for index in sorted(found)]
