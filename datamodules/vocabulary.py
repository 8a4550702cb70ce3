"""A tokenizer, as the data path uses it."""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datamodules.additions import with_additions
from datamodules.encoder import Encoder
from datamodules.errors import MetalmError
from datamodules.languages import set_languages, unset_languages
from datamodules.marian import marian_backends
from datamodules.tokenizer_files import files_of


class Vocabulary(Encoder):
    """A transformers tokenizer with the markers added, its special ids, and its files."""

    def __init__(
        self, tokenizer: Any, markers: Sequence[str] = (), languages: tuple[str | None, str | None] = (None, None)
    ) -> None:
        """`languages` are the codes of the inputs and of the targets, for a tokenizer that has such codes."""
        tokenizer = _load(str(tokenizer)) if isinstance(tokenizer, str | Path) else copy.deepcopy(tokenizer)
        if markers:
            tokenizer.add_tokens(list(markers), special_tokens=True)
        self._languages = languages
        self._extensions: dict[Any, Vocabulary] = {}
        self.unset_languages = unset_languages(tokenizer, *languages)
        set_languages(tokenizer, *languages)
        # Read now, since a tokenizer without a target language sets it to the source's when it first encodes a target.
        self.target_language: str | None = getattr(tokenizer, "tgt_lang", None)
        self._original = tokenizer
        tokenizer, target_definition = _with_backend(tokenizer)
        self.tokenizer = tokenizer
        self.eos_id = _first_defined(tokenizer.eos_token_id, tokenizer.sep_token_id)
        self.bos_id = _first_defined(tokenizer.bos_token_id, tokenizer.cls_token_id, self.eos_id)
        self.pad_id = _first_defined(tokenizer.pad_token_id, self.eos_id, 0)
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        ids = {marker: tokenizer.convert_tokens_to_ids(marker) for marker in markers}
        super().__init__(backend.to_str(), ids, len(tokenizer), tokenizer.unk_token_id, target_definition)
        self.backend = backend
        self.new_characters: list[int] = []  # The first and the stop id of those that were added for this data.
        self.special_ids = sorted(i for i, token in backend.get_added_tokens_decoder().items() if token.special)

    def extended(self, tokens: Sequence[str], characters: Sequence[str]) -> "Vocabulary":
        """With these special tokens and characters. Copying a tokenizer takes a second, so the result is kept."""
        if not characters and set(tokens) <= self.tokenizer.get_added_vocab().keys():
            return self
        if self.target_definition is not None:
            lacking = " ".join(map(repr, characters or tokens))
            raise MetalmError(
                f"Marian's tokenizer lacks {lacking:.200}, and nothing can be added to it. "
                "Remove data.allowed_special, and set data.add_characters=false to train on <unk> instead."
            )
        key = (tuple(tokens), tuple(characters))
        if key not in self._extensions:
            larger = Vocabulary(with_additions(self.tokenizer, tokens, characters), list(self.markers), self._languages)
            larger.unset_languages = self.unset_languages
            larger.new_characters = [self.size, larger.size] if characters else []
            self._extensions[key] = larger
        return self._extensions[key]

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The tokenizer as the files that transformers loads."""
        return files_of(self._original)


def _with_backend(tokenizer: Any) -> tuple[Any, str | None]:
    """The tokenizer, or a stand-in that has a `tokenizers` backend; and the targets' definition, if it is another."""
    from transformers import PreTrainedTokenizerFast

    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer, None
    if not hasattr(tokenizer, "spm_target"):
        raise MetalmError("This tokenizer is not backed by the `tokenizers` library. Use one with a tokenizer.json.")
    source, target = marian_backends(tokenizer)
    return PreTrainedTokenizerFast(tokenizer_object=source, **tokenizer.special_tokens_map), target.to_str()


def _first_defined(*ids: Any) -> Any:
    return next((token for token in ids if token is not None), None)


def _load(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise MetalmError(f"Cannot load the tokenizer {name!r}: {cause}\nGive a Hub name or a folder.") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        # For a folder with a model's config alone, transformers makes up an empty tokenizer.
        raise MetalmError(f"{name!r} holds no tokenizer. Set data.tokenizer to a Hub name or a folder with one.")
    return tokenizer
