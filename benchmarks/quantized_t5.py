"""Peak memory and exact match of a T5 on BoolQ, with weights in float32, 8 bits and 4 bits.

    python benchmarks/quantized_t5.py boolq/dev.jsonl.gz

Each type has a new process. Memory is the rise in the kernel's high-water mark of resident memory, so Linux only.
"""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
from jsonargparse import auto_cli

TEMPLATE = "{passage}\nQuestion: {question}?\nAnswer yes or no."


def resident_gb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 2**20


def measure(model: str, dtype: str, records: list[dict[str, str]]) -> tuple[list[str], float, float]:
    """The answers, and the peaks of loading and of predicting."""
    import transformers

    import metalm
    from lightning_modules.models.loading import import_bitsandbytes

    # Libraries are loaded before the count begins.
    import_bitsandbytes()
    _ = metalm.Seq2SeqLM, transformers.T5ForConditionalGeneration
    before = resident_gb("VmRSS")
    module = metalm.Seq2SeqLM(model, weights_dtype=dtype)
    for weight in module.parameters():
        weight.max()  # float32 weights are mapped from their file, and count only once they are read.
    loading = resident_gb("VmHWM") - before
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    with tempfile.TemporaryDirectory() as cache:
        data = metalm.TextToTextDataModule(
            test=records, input_template=TEMPLATE, seq_len=1024, target_len=4, batch_size=4, cache_dir=cache
        )
        trainer = metalm.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        outputs = metalm.predict(module, data, trainer)
    return [output["text"].lower() for output in outputs], loading, resident_gb("VmHWM") - before


def main(boolq: Path, model: str = "google/flan-t5-base", examples: int = 300) -> None:
    """Predict the first `examples` questions with each type of weight."""
    questions = pd.read_json(boolq, lines=True).head(examples)
    records = questions[["passage", "question"]].to_dict("records")
    right = questions["answer"].map({True: "yes", False: "no"})
    answers = {}
    for dtype in ("float32", "int8", "nf4"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            outputs, loading, predicting = pool.submit(measure, model, dtype, records).result()
        answers[dtype] = pd.Series(outputs)
        print(
            f"{dtype}: loading {loading:.2f} GB, predicting {predicting:.2f} GB, "
            f"exact match {(answers[dtype] == right).sum()} of {len(right)}, "
            f"as float32 {(answers[dtype] == answers['float32']).sum()}",
            flush=True,
        )


if __name__ == "__main__":
    auto_cli(main)
