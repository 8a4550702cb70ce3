"""The rows of the table. The first contender of each is metalm."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.suite import kernels, lit, ours, peers, study, xla
from benchmarks.suite.measure import Bench, Result

Contender = Callable[[Bench], Result]


class Row(NamedTuple):
    contenders: dict[str, Contender]
    unit: str = "tokens/s"


def _causal(model: str, paragraphs: bool) -> Row:
    common = {"model": model, "paragraphs": paragraphs}
    contenders = {
        "metalm": partial(ours.causal, **common),
        "Trainer, padded to length": partial(peers.causal, **common, to_length=True),
        "Trainer, grouped by length": partial(peers.causal, **common, to_length=False),
        "Trainer, grouped, as many tokens a step": partial(peers.causal, **common, to_length=False, same_tokens=True),
        "TRL, packed": partial(peers.trl_packed, **common),
    }
    return Row({name: contender for name, contender in contenders.items() if paragraphs or "grouped" not in name})


def _share(training: Contender, product: Callable[..., Result]) -> Row:
    by_onednn = partial(product, by_onednn=True)
    return Row({"metalm": training, "one large product": product, "the same, by oneDNN": by_onednn}, "GFLOP/s")


_GPT2, _SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
_BERT, _ROBERTA, _T5 = "google-bert/bert-base-cased", "FacebookAI/roberta-base", "google-t5/t5-small"
ROWS = {
    "matrix-product": _share(partial(ours.causal, model=_GPT2, as_flops=True), kernels.matrix_product),
    "study-matrix-product": _share(study.our_flops, study.matrix_product),
    "study-time-to-loss": Row({"metalm": study.our_time, "Trainer, AdamW": study.peer_time}, "runs an hour"),
    "loss": Row({"metalm": partial(kernels.loss, chunked=True), "full logits": partial(kernels.loss, chunked=False)}),
    "distilgpt2": _causal(_GPT2, paragraphs=False),
    "distilgpt2-paragraphs": _causal(_GPT2, paragraphs=True),
    "smollm2": _causal(_SMOL, paragraphs=False),
    "smollm2-paragraphs": _causal(_SMOL, paragraphs=True),
    "litgpt": Row(
        {
            "metalm": partial(ours.causal, model=_SMOL),
            "LitGPT": partial(lit.causal, model=_SMOL, compile=False),
            "LitGPT, compiled": partial(lit.causal, model=_SMOL, compile=True),
        }
    ),
    "compile": Row(
        {
            "metalm": partial(ours.causal, model=_GPT2),
            "metalm, compiled": partial(ours.causal, model=_GPT2, compile=True),
        }
    ),
    "roberta": Row({"metalm": partial(ours.masked, model=_ROBERTA), "Trainer": partial(peers.masked, model=_ROBERTA)}),
    "sst2": Row(
        {
            "metalm": partial(ours.classification, model=_BERT),
            "Trainer, padded to 128": partial(peers.classification, model=_BERT, length=128),
            "Trainer, padded to the longest": partial(peers.classification, model=_BERT, length=None),
        }
    ),
    "multi30k": Row(
        {"metalm": partial(ours.translation, model=_T5), "Seq2SeqTrainer": partial(peers.translation, model=_T5)}
    ),
    "xla": Row({"metalm": partial(xla.contender, ours=True), "stock Lightning": partial(xla.contender, ours=False)}),
}
