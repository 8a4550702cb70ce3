"""The language codes that a multilingual tokenizer puts around inputs and targets."""

from typing import Any

from datamodules.errors import MetalmError, suggestion

_LISTED = 8


def has_language_codes(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "src_lang") and hasattr(tokenizer, "tgt_lang")


def set_languages(tokenizer: Any, source: str | None, target: str | None) -> None:
    """Change the tokenizer in place, so that it is also saved with them. None keeps its own."""
    for setting, name, code in (("source_language", "src_lang", source), ("target_language", "tgt_lang", target)):
        if code is None:
            continue
        if not has_language_codes(tokenizer):
            raise MetalmError(
                f"data.{setting} is {code!r}, and this tokenizer has no language codes. Remove it. "
                "A model that is told the language in words, or by >>deu<<, takes that in data.input_template."
            )
        codes = _codes(tokenizer)
        if code not in codes:
            alike = [known for known in codes if known.lower().startswith(str(code).lower())][:_LISTED]
            hint = f" Did you mean {' or '.join(map(repr, alike))}?" if alike else suggestion(str(code), codes)
            raise MetalmError(
                f"data.{setting} is {code!r}, and the tokenizer's codes are such as {', '.join(codes[:_LISTED])}.{hint}"
            )
        setattr(tokenizer, name, code)
        tokenizer.init_kwargs[name] = code


def unset_languages(tokenizer: Any, source: str | None, target: str | None) -> list[str]:
    """The settings that nobody has chosen. Without a target language, a tokenizer's source is its class's default."""
    if not has_language_codes(tokenizer) or tokenizer.tgt_lang is not None:
        return []
    return [f"data.{name}_language" for name, code in (("source", source), ("target", target)) if code is None]


def _codes(tokenizer: Any) -> list[str]:
    added = (str(token) for token in tokenizer.added_tokens_decoder.values())
    return [token for token in added if token.replace("_", "").isalpha()]
