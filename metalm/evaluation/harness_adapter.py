"""A model for lm-evaluation-harness, whose every request opens with BOS and a metadata prefix."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from tqdm.auto import tqdm

from datamodules.errors import MetalmError, RecordError
from lightning_modules.devices import needs_fixed_shapes
from metalm.evaluation.scorer import Scorer
from metalm.evaluation.trees import Request

_NEW_TOKENS = 256
_SAMPLING = ("do_sample", "temperature", "top_p", "top_k", "num_beams", "repetition_penalty")


class HarnessAdapter(TemplateLM):
    """The harness sees one process. Where the Trainer has several ranks, they share the batches among themselves."""

    def __init__(self, scorer: Scorer, metadata: Mapping[str, Any]) -> None:
        super().__init__()
        self._scorer = scorer
        self._opening = scorer.opening(metadata)
        self.tokenizer = self._scorer.vocabulary.tokenizer

    @property
    def eot_token_id(self) -> int:
        return self._scorer.vocabulary.eos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        return self._scorer.vocabulary.encode([string])[0]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """Split context from continuation as the harness does, but tokenise in bulk, and each context only once."""
        pairs = [request.args for request in requests]
        contexts = list({context.rstrip() for context, _ in pairs})
        encoded = dict(zip(contexts, self._scorer.vocabulary.encode(contexts), strict=True))
        wholes = self._scorer.vocabulary.encode([context + continuation for context, continuation in pairs])
        split = []
        for pair, whole in zip(pairs, wholes, strict=True):
            context = encoded[pair[0].rstrip()]
            split.append((pair, context, whole[len(context) :]))
        return self._loglikelihood_tokens(split)

    def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        scored = []
        for pair, context, continuation in requests:
            if not continuation:
                raise MetalmError(f"The continuation {pair[1]!r:.60} has no tokens of its own. Check the task.")
            try:
                text = np.array(context + continuation, np.int32)
                scored.append(self._scorer.request(self._opening, text, len(continuation)))
            except RecordError as error:
                raise MetalmError(f"For the continuation {pair[1]!r:.60}, {error} Raise seq_len.") from None
        found = self._scorer.likelihoods(scored)
        results = list(zip((-found.nats).tolist(), found.greedy.tolist(), strict=True))
        for (pair, _, _), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", pair, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Every token is scored once, in windows that are as full as they can be. Each window has the prefix."""
        budget = self._scorer.seq_len + 1 - len(self._opening)
        windows: list[Request] = []
        owners = []
        for number, text in enumerate(self._scorer.encode([request.args[0] for request in requests])):
            start = 0
            while start < len(text):
                # Every window but the first spends one position on the token before its targets.
                most_targets = budget if start == 0 else budget - 1
                stop = min(start + most_targets, len(text))
                windows.append(self._scorer.request(self._opening, text[:stop], stop - start))
                owners.append(number)
                start = stop
        window_nats = self._scorer.likelihoods(windows).nats
        nats = np.bincount(np.array(owners, np.int64), weights=window_nats, minlength=len(requests))
        results = (-nats).tolist()
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, result)
        return results

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """One request at a time, in the weights' own precision, and greedy unless the task says otherwise."""
        module = self._scorer.module
        device = self._scorer.trainer.strategy.root_device
        original_device = module.device
        was_training = module.training
        # On XLA every new length would compile.
        module.to("cpu" if needs_fixed_shapes(device) else device).eval()
        results = []
        try:
            for request in tqdm(requests, desc="Generating", disable=disable_tqdm or None, delay=1):
                results.append(self._generate(*request.args))
                self.cache_hook.add_partial("generate_until", request.args, results[-1])
        finally:
            module.to(original_device).train(was_training)
        return results

    def _generate(self, context: str, settings: Mapping[str, Any]) -> str:
        vocabulary = self._scorer.vocabulary
        network = self._scorer.module.model
        new_tokens = settings.get("max_gen_toks") or settings.get("max_new_tokens") or _NEW_TOKENS
        budget = self._scorer.seq_len - new_tokens - len(self._opening)
        if budget < 1:
            raise MetalmError(
                f"{new_tokens} new tokens leave no context in seq_len {self._scorer.seq_len}. "
                "Raise seq_len, or lower max_gen_toks."
            )
        stops = settings.get("until") or []
        if isinstance(stops, str):
            stops = [stops]
        stops = [stop for stop in stops if stop]
        prompt = [*self._opening.tolist(), *self.tok_encode(context)[-budget:]]
        options = {name: settings[name] for name in _SAMPLING if name in settings}
        options.setdefault("do_sample", bool(options.get("temperature")))
        if not options["do_sample"]:
            options = {name: value for name, value in options.items() if name not in ("temperature", "top_p", "top_k")}

        def text_of(ids: torch.Tensor) -> str:
            return self.tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)

        def has_stopped(rows: torch.Tensor, scores: Any) -> torch.Tensor:
            return torch.tensor([any(stop in text_of(row) for stop in stops) for row in rows], device=rows.device)

        ids = torch.tensor([prompt], device=network.device)
        generated = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new_tokens,
            eos_token_id=vocabulary.eos_id,
            pad_token_id=vocabulary.pad_id,
            stopping_criteria=[has_stopped],
            **options,
        )
        text = text_of(generated[0])
        for stop in stops:
            text = text.partition(stop)[0]
        return text
