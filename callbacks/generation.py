"""Generate text under given metadata. The `Samples` callback and `metalm.generate` share this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from datamodules.errors import MetalmError, require_at_least
from datamodules.metadata.config import MetadataConfig
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.chat.prefix import chat_tokens
from datamodules.tasks.chat.template import ChatTemplate
from datamodules.tasks.prompts import opening_tokens
from lightning_modules.models.generation import stop_tokens

_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


@dataclass(frozen=True)
class Writer:
    """A causal model, and the format that it was trained with."""

    model: Any
    vocabulary: Vocabulary
    config: MetadataConfig
    seq_len: int
    template: ChatTemplate | None = None  # With one, the prompt is the user's turn, or a conversation's record.

    def write(
        self,
        metadata: Mapping[str, Any],
        prompt: str | Mapping[str, Any] = "",
        *,
        announce: Sequence[str] = (),
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 1.0,
        guidance: float = 1.0,
        seed: int = 0,
    ) -> str:
        """The text that follows the prompt. The model's mode and the random streams are left as they were."""
        require_at_least("max_new_tokens", max_new_tokens, 1)
        require_at_least("temperature", temperature, 0)
        if not 0 < top_p <= 1:
            raise MetalmError(f"top_p is {top_p}. Give a number above 0, up to 1.")
        model = self.model
        vocabulary = self.vocabulary
        device = self.model.device
        context, text = self.tokens(metadata, prompt, announce)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if positions and len(context) + max_new_tokens > positions:
            raise MetalmError(
                f"The prefix and the prompt take {len(context)} of the model's {positions} positions. "
                "Lower max_new_tokens, or shorten the prompt."
            )
        stops = stop_tokens(model, vocabulary.eos_id)
        if self.template is not None:
            stops += [end for end in (self.template.end_of_turn_id, self.template.end_of_call_id) if end is not None]
        ids = torch.tensor([context], device=device)
        options: dict[str, Any] = {"do_sample": temperature > 0}
        if temperature:
            options |= {"temperature": temperature, "top_p": top_p, "top_k": 0}
        if guidance != 1:
            # The same text without metadata, as a document that drew none is trained.
            without = self.tokens({}, prompt)[0] if self.template else [vocabulary.bos_id, *text]
            bare = torch.tensor([without], device=device)
            options |= {"guidance_scale": guidance, "negative_prompt_ids": bare}
        was_training = model.training
        others = [] if device.type == "cpu" else [device.index]
        model.eval()
        try:
            with torch.random.fork_rng(others, device_type=device.type if others else "cuda"), torch.no_grad():
                _seed_only(device, seed)
                written = model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=max_new_tokens,
                    max_length=None,
                    eos_token_id=stops,
                    pad_token_id=vocabulary.pad_id,
                    **options,
                )[0, len(context) :].tolist()
        finally:
            model.train(was_training)
        return _continuation(vocabulary, text, [token for token in written if token not in stops])

    def tokens(
        self, metadata: Mapping[str, Any], prompt: str | Mapping[str, Any], announce: Sequence[str] = ()
    ) -> tuple[list[int], list[int]]:
        """All that the model is given, and the text within it that the model continues."""
        if self.template is None:
            assert isinstance(prompt, str)
            text = self.vocabulary.encode([prompt])[0]
            return opening_tokens(metadata, announce, self.vocabulary, self.config, self.seq_len) + text, text
        if announce:
            raise MetalmError("A conversation has no local metadata. Leave `announce` out.")
        if isinstance(prompt, str):
            prompt = {"messages": [{"role": "user", "content": prompt}]}
        return chat_tokens(metadata, prompt, self.template, self.config, self.seq_len), []


def _seed_only(device: torch.device, seed: int) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    elif device.type == "cuda":  # torch.cuda.manual_seed would seed the current GPU, which may be another.
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        getattr(torch, device.type).manual_seed(seed)


def _continuation(vocabulary: Vocabulary, prompt: list[int], written: list[int]) -> str:
    """Decoded after the prompt, since some tokenizers drop the space that starts a text."""
    before = vocabulary.decode(prompt)
    # Byte fallback decodes a run of bytes together. If the last character is unfinished, the prompt's end is lost too.
    for stop in range(len(written), max(len(written) - _LONGEST_CHARACTER, -1), -1):
        whole = vocabulary.decode(prompt + written[:stop])
        if whole.startswith(before):
            return whole.removeprefix(before) + vocabulary.decode(written[stop:])
    return vocabulary.decode(written)
