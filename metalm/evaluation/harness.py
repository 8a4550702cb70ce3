"""A model for lm-evaluation-harness, whose every request opens with BOS and a metadata prefix."""

import importlib.util
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning as L
import numpy as np
import torch
from tqdm.auto import tqdm

from datamodules.errors import MetalmError, RecordError, log, missing_extra
from lightning_modules.causal_lm import CausalLM
from lightning_modules.devices import needs_fixed_shapes
from lightning_modules.models.generation import stop_tokens
from metalm.evaluation.scorer import Choice, Scorer

if TYPE_CHECKING:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import CacheHook

_NEW_TOKENS = 256
_SEARCH = ("do_sample", "num_beams", "repetition_penalty")
_SAMPLING = ("temperature", "top_p", "top_k")


def harness_model(
    model: CausalLM | str | Path,
    metadata: Mapping[str, Any] | None = None,
    *,
    seq_len: int | None = None,
    batch_tokens: int | None = None,
    trainer: L.Trainer | None = None,
) -> Any:
    """Run lm-evaluation-harness's tasks with a metadata prefix.

    The result is the `model` to pass to `lm_eval.simple_evaluate`.

    Args:
        model: A module, a checkpoint, an export, or a Hub name.
        metadata: The values of the prefix. By default there is none.
        seq_len: The longest input. By default that of training, or else the model's positions up to 2,048.
        batch_tokens: The size of a batch on each device. By default 2,048, and 16,384 on a GPU.
        trainer: Chooses the device and the precision. By default, as the model last ran.
    """
    if importlib.util.find_spec("lm_eval") is None:
        raise missing_extra("harness_model needs lm-evaluation-harness", "harness")
    from lm_eval.api.model import LM

    class HarnessModel(_Adapter, LM):  # type: ignore[misc]
        """Defined here because lm_eval is an extra."""

    scorer = Scorer(model, metadata or (), seq_len=seq_len, batch_tokens=batch_tokens, trainer=trainer)
    return HarnessModel(scorer, metadata or {})


class _Adapter:
    """The harness sees one process. Where the Trainer has several ranks, they share the batches among themselves."""

    cache_hook: "CacheHook"

    def __init__(self, scorer: Scorer, metadata: Mapping[str, Any]) -> None:
        super().__init__()
        self._scorer = scorer
        self._opening = scorer.opening(metadata)
        self._truncated = 0
        self.tokenizer = scorer.vocabulary.tokenizer

    def tok_encode(self, text: str) -> list[int]:
        return self._scorer.vocabulary.encode([text])[0]

    def get_model_info(self) -> dict[str, int]:
        """The harness adds this to the `config` of its results."""
        return {"seq_len": self._scorer.seq_len, "truncated_requests": self._truncated}

    def loglikelihood(self, requests: list["Instance"], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        scorer = self._scorer
        encoded = []
        for _, question in itertools.groupby(requests, lambda request: (request.task_name, request.doc_id)):
            encoded += scorer.encode_choices([Choice(*request.args) for request in question])
        scored = []
        for request, choice in zip(requests, encoded, strict=True):
            try:
                scored.append(scorer.request(self._opening, choice.tokens, choice.targets))
            except RecordError as error:
                raise MetalmError(f"For the continuation {request.args[1]!r:.60}, {error}") from None
        self._report_truncation([scorer.truncates(self._opening, choice.tokens) for choice in encoded])
        nats, greedy = scorer.likelihoods(scored)
        return self._cached("loglikelihood", requests, list(zip((-nats).tolist(), greedy.tolist(), strict=True)))

    def loglikelihood_rolling(self, requests: list["Instance"], disable_tqdm: bool = False) -> list[float]:
        """Every token is scored once, in windows that are as full as they can be. Each window has the prefix."""
        budget = self._scorer.seq_len + 1 - len(self._opening)
        windows = []
        owners = []
        for number, text in enumerate(self._scorer.encode([request.args[0] for request in requests])):
            # Every window but the first spends one position on the token before its targets.
            edges = [0, *range(budget, len(text), budget - 1), len(text)] if len(text) else []
            for start, stop in itertools.pairwise(edges):
                windows.append(self._scorer.request(self._opening, text[:stop], stop - start))
                owners.append(number)
        nats = np.bincount(np.array(owners, np.int64), self._scorer.likelihoods(windows).nats, len(requests))
        return self._cached("loglikelihood_rolling", requests, (-nats).tolist())

    def generate_until(self, requests: list["Instance"], disable_tqdm: bool = False) -> list[str]:
        """One request at a time, in the weights' own precision, and greedy unless the task says otherwise."""
        module = self._scorer.module
        device = self._scorer.trainer.strategy.root_device
        original_device = module.device
        was_training = module.training
        self._report_truncation([len(self.tok_encode(r.args[0])) > self._context_budget(r.args[1]) for r in requests])
        module.to("cpu" if needs_fixed_shapes(device) else device).eval()  # On XLA every new length would compile.
        texts = []
        try:
            for request in tqdm(requests, desc="Generating", disable=disable_tqdm or None, delay=1):
                texts += self._cached("generate_until", [request], [self._generate(*request.args)])
        finally:
            module.to(original_device).train(was_training)
        return texts

    def _context_budget(self, settings: Mapping[str, Any]) -> int:
        budget = self._scorer.seq_len - _new_tokens(settings) - len(self._opening)
        if budget < 1:
            raise MetalmError(
                f"{_new_tokens(settings)} new tokens leave no context in seq_len {self._scorer.seq_len}. "
                "Raise seq_len, or lower max_gen_toks."
            )
        return budget

    def _generate(self, context: str, settings: Mapping[str, Any]) -> str:
        vocabulary = self._scorer.vocabulary
        network = self._scorer.module.model
        prompt = [*self._opening.tolist(), *self.tok_encode(context)[-self._context_budget(settings) :]]
        until = settings.get("until") or []
        stop_texts = [text for text in ([until] if isinstance(until, str) else until) if text]
        stop_ids = stop_tokens(network, vocabulary.eos_id)
        samples = settings.get("do_sample", bool(settings.get("temperature")))
        options = {name: settings[name] for name in _SEARCH + (_SAMPLING if samples else ()) if name in settings}

        def written(row: torch.Tensor) -> str:
            """With its special tokens, since a task may stop at one."""
            tokens = itertools.takewhile(lambda token: token not in stop_ids, row[len(prompt) :].tolist())
            return self.tokenizer.decode(list(tokens), skip_special_tokens=False)

        def has_stopped(rows: torch.Tensor, scores: object) -> torch.Tensor:
            return torch.tensor([any(stop in written(row) for stop in stop_texts) for row in rows], device=rows.device)

        ids = torch.tensor([prompt], device=network.device)
        (generated,) = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=_new_tokens(settings),
            eos_token_id=stop_ids,
            pad_token_id=vocabulary.pad_id,
            stopping_criteria=[has_stopped],
            **options | {"do_sample": samples},
        )
        text = written(generated)
        for stop in stop_texts:
            text = text.partition(stop)[0]
        for token_id, token in self.tokenizer.added_tokens_decoder.items():
            if token.special and token_id in generated[len(prompt) :]:
                text = text.replace(token.content, "")
        return text

    def _report_truncation(self, is_truncated: list[bool]) -> None:
        self._truncated += sum(is_truncated)
        if any(is_truncated):
            log.warning(
                f"{sum(is_truncated):,} of {len(is_truncated):,} requests lose the start of their context, to fit "
                f"seq_len {self._scorer.seq_len}. Use fewer shots, or raise seq_len if the model can take more."
            )

    def _cached(self, method: str, requests: list["Instance"], results: list[Any]) -> list[Any]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(method, request.args, result)
        return results


def _new_tokens(settings: Mapping[str, Any]) -> int:
    return settings.get("max_gen_toks") or settings.get("max_new_tokens") or _NEW_TOKENS
