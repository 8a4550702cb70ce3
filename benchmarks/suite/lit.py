"""LitGPT's side of the SmolLM2 row: its model and loss, on rows cut from one stream of documents, as it pretrains.

The rows have no padding. A step is credited with the stream's share of text tokens. Nothing is logged.
"""

import torch
import transformers as hf

from benchmarks.suite.measure import Bench, Result, corpus, now
from benchmarks.suite.peers import DOCUMENTS, LENGTH, prefix_of

_ROWS = 4


def causal(bench: Bench, model: str, compile: bool) -> Result:
    """LitGPT's pretraining compiles the model. The first step, which does that, is not timed."""
    import litgpt
    from litgpt.utils import chunked_cross_entropy

    batches, text_share = _batches(bench, model)
    network = litgpt.GPT.from_name(model.split("/")[-1]).to(bench.device)
    network.transformer.wte.weight = network.lm_head.weight
    torch.nn.init.normal_(network.lm_head.weight, std=0.02)  # An embedding's default would give subnormal gradients.
    network.max_seq_length = LENGTH
    optimizer = torch.optim.AdamW(network.parameters(), lr=5e-5, fused=True)
    forward = torch.compile(network) if compile else network
    times = []
    for batch in batches.to(bench.device):
        with torch.autocast(bench.device, torch.bfloat16, enabled=bench.precision == "bf16-mixed"):
            loss = chunked_cross_entropy(forward(batch[:, :-1].contiguous()), batch[:, 1:].contiguous())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(now(bench))
    return Result(bench.steps * _ROWS * LENGTH * text_share / (times[-1] - times[0]))


def _batches(bench: Bench, model: str) -> tuple[torch.Tensor, float]:
    """Token ids as [steps, rows, length + 1], and the share of the stream that is text."""
    tokenizer = hf.AutoTokenizer.from_pretrained(model, model_max_length=10**9)
    stream = []
    text_tokens = 0
    for record in corpus(bench, count=DOCUMENTS):
        prefix, text = tokenizer([prefix_of(record), record["text"]], add_special_tokens=False).input_ids
        stream += [*prefix, *text, tokenizer.eos_token_id]
        text_tokens += len(text)
    shape = torch.Size([1 + bench.steps, _ROWS, LENGTH + 1])
    return torch.tensor(stream[: shape.numel()]).view(shape), text_tokens / len(stream)
