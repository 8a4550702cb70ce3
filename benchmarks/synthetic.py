"""Random words, each of which is one token, for benchmarks that download nothing."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_WORDS = [f"w{number}" for number in range(255)]


def word_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {word: index for index, word in enumerate(["<end>", *_WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token=_WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")


def documents(count: int, length: int) -> list[dict[str, str]]:
    generator = random.Random(0)
    return [{"text": " ".join(generator.choices(_WORDS, k=length))} for _ in range(count)]
