"""G11, trained is exported: for each architecture, tied and untied, with and without added tokens and LoRA.

A seeded sample runs with the other tests, and a case for each architecture with the slow ones.
`make test-conformance` runs them all.
"""

import itertools
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import metalm
from lightning_modules.models.vocabulary import plain_name
from tests import tiny_tasks
from tests.conformance import references
from tests.conformance.architectures import ARCHITECTURES, LANGUAGES, TASKS, Architecture, publish, table, tokenizer
from tests.training import trainer


class Case(NamedTuple):
    architecture: Architecture
    tied: bool
    adds_tokens: bool
    lora: str  # `full` is none. `vocabulary` adapts the embeddings and the head too.

    def __str__(self):
        return f"{self.architecture}-{'tied' if self.tied else 'untied'}-{self.lora}" + "-tokens" * self.adds_tokens


def cases():
    rng = random.Random(0)
    quick = rng.sample(ARCHITECTURES, 6)
    for architecture in ARCHITECTURES:
        ties = [True] if architecture.task == "classification" else [True, False]  # It has no head to tie.
        variants = [*itertools.product(ties, [False, True], ["full", "lora"]), (True, True, "vocabulary")]
        sampled = rng.choice(variants)
        for variant in variants:
            marks = (
                [pytest.mark.conformance] if variant != sampled else [pytest.mark.slow] * (architecture not in quick)
            )
            case = Case(architecture, *variant)
            yield pytest.param(case, id=str(case), marks=marks)


def data_module(case, base):
    architecture = case.architecture
    markers = {"prefix_start": "<meta>", "prefix_end": "<text>", "special_tokens": ["<meta>", "<text>"]}
    settings = {"seq_len": 64, "batch_size": 4, "validation_fraction": 0, "tokenizer": base}
    settings["metadata"] = {"keys": ["source"], "probability": 0.7} | (markers if case.adds_tokens else {})
    settings["rows"] = "packed" if architecture.packs else "longest"
    if architecture.task == "text_to_text":
        settings |= {"target_template": "{target}", "target_len": 12}
    if architecture.tokenizer in LANGUAGES:
        settings["source_language"], settings["target_language"] = LANGUAGES[architecture.tokenizer]
    return getattr(metalm, TASKS[architecture.task][1])(tiny_tasks.examples(8, max_words=14), **settings)


def lora_of(case, auto, base):
    if case.lora != "vocabulary":
        return {"rank": 2} if case.lora == "lora" else None
    model = auto.from_pretrained(base)
    stacks = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [model]
    layers = [stack.get_input_embeddings() for stack in stacks] + [model.get_output_embeddings()]
    return {"rank": 2, "targets": [name for name, layer in model.named_modules() if layer in layers]}


def our_loss(module, batch):
    with torch.no_grad():
        return module.eval()._summed_loss(batch, module.scoreboard["val"]).item()


def greedy(model, batch):
    """With nothing but the model's own generation config, apart from a causal model's length."""
    row = batch.input_ids[:1, :6]
    options = {} if model.config.is_encoder_decoder else {"max_new_tokens": 6, "max_length": None}
    return model.eval().generate(input_ids=row, attention_mask=torch.ones_like(row), **options).tolist()


def should_move(case, exported, start, new, lora):
    """Names of the weights that must have changed, out of those that transformers' loss has a gradient for."""
    learning = {
        name
        for name, weight in exported.named_parameters()
        if weight.grad is not None and weight.grad.abs().max() > 1e-5
    }
    if case.lora == "full":
        return learning - set(exported._keys_to_ignore_on_save or ())
    if case.lora == "vocabulary":
        return learning & ({f"{name}.weight" for name in lora["targets"]} | new)
    body = set(exported.base_model.modules()) - {exported.get_output_embeddings()}
    linear = {
        f"{name}.weight"
        for name, layer in exported.named_modules()
        if layer in body
        and isinstance(layer, torch.nn.Linear | Conv1D)
        and not name.endswith(case.architecture.unadapted)
    }
    experts = {name for name, weight in start.items() if weight.ndim == 3 and ".experts." in name}
    return learning & (linear | experts | new)


@pytest.mark.parametrize("case", list(cases()))
def test_what_is_trained_is_what_is_saved(case, tmp_path):
    task = case.architecture.task
    kind = getattr(metalm, TASKS[task][0])
    auto = getattr(transformers, kind.auto_class)
    base = publish(case.architecture, tmp_path / "base", case.tied)
    published, report = auto.from_pretrained(base, output_loading_info=True)
    lora = lora_of(case, auto, base)
    data = data_module(case, base)
    torch.manual_seed(0)
    module = kind(base, lora=lora, learning_rate=2e-2, weight_decay=0, warmup_steps=0)
    module.prepare(data.describe())
    batch = next(iter(data.train_dataloader()))
    start = {plain_name(name): weight.clone() for name, weight in module.model.state_dict().items()}
    untrained = our_loss(module, batch)
    if not case.adds_tokens and task != "classification":
        assert untrained == pytest.approx(references.summed_loss(published, task, batch).item(), rel=1e-4)

    run = trainer(max_steps=3)
    run.fit(module, data)
    run.save_checkpoint("trained.ckpt")
    module.export("export")
    trained = our_loss(module, batch)
    assert abs(trained - untrained) > 1e-3 * untrained

    exported, loading = auto.from_pretrained("export", output_loading_info=True)
    assert not any(loading.values())
    loss = references.summed_loss(exported, task, batch)
    assert loss.item() == pytest.approx(trained, rel=1e-4, abs=1e-4)
    rebuilt = kind.load_from_checkpoint("trained.ckpt")
    assert our_loss(rebuilt, batch) == pytest.approx(trained, rel=1e-6)
    assert trainable(rebuilt) == trainable(module)
    if kind.generates:
        assert greedy(module.model, batch) == greedy(rebuilt.model, batch) == greedy(exported, batch)

    loss.backward()
    weights = exported.state_dict()
    moved = {name for name, weight in weights.items() if not torch.equal(weight, start[name])}
    assert should_move(case, exported, start, set(report["missing_keys"]), lora) <= moved
    if case.lora == "lora":
        assert_only_new_rows_moved(case, exported, start)
    if lora:
        assert_adapters_alone_do_the_same(module, batch, trained)


def trainable(module):
    return {name for name, weight in module.named_parameters() if weight.requires_grad}


def assert_only_new_rows_moved(case, exported, start):
    known = len(tokenizer(case.architecture.tokenizer))
    for name, weight in exported.named_parameters():
        if len(weight) == known + 2 * case.adds_tokens:
            assert torch.equal(weight[:known], start[name][:known]), name
            if case.adds_tokens and weight.grad is not None and weight.grad[known:].any():
                assert not torch.equal(weight[known:], start[name][known:]), name


def assert_adapters_alone_do_the_same(module, batch, trained):
    module.export("adapters", adapters=True)
    loaded = type(module)("adapters")
    loaded.prepare(module.description)
    assert our_loss(loaded, batch) == pytest.approx(trained, rel=1e-4, abs=1e-4)
    code = "\n".join(re.findall(r"```python\n(.*?)\n```", Path("adapters/README.md").read_text(), re.DOTALL))
    names = {}
    exec(code.replace('folder = "."', 'folder = "adapters"'), names)
    assert references.summed_loss(names["model"].get_base_model(), module.task, batch).item() == pytest.approx(
        trained, rel=1e-4, abs=1e-4
    )


def test_the_manual_lists_these_architectures():
    assert len({architecture.model_type for architecture in ARCHITECTURES}) >= 20
    assert table() in (Path(__file__).parents[2] / "docs/models.md").read_text()


@pytest.mark.conformance
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_a_quantised_model_is_saved_as_it_was_trained(architecture, tmp_path):
    case = Case(architecture, tied=True, adds_tokens=True, lora="lora")
    kind = getattr(metalm, TASKS[architecture.task][0])
    base = publish(architecture, tmp_path / "base", case.tied)
    data = data_module(case, base)
    settings = {"lora": {"rank": 2}, "learning_rate": 2e-2, "weights_dtype": "nf4"}
    if architecture.model_type == "mamba":
        with pytest.raises(metalm.MetalmError, match="no layers that can be quantised"):
            kind(base, **settings)
        return
    module = kind(base, **settings)
    run = trainer(max_steps=3)
    run.fit(module, data)
    run.save_checkpoint("trained.ckpt")
    module.export("export")
    batch = next(iter(data.train_dataloader()))
    trained = our_loss(module, batch)
    exported, loading = getattr(transformers, kind.auto_class).from_pretrained("export", output_loading_info=True)
    assert not any(loading.values())
    assert references.summed_loss(exported, architecture.task, batch).item() == pytest.approx(trained, rel=1e-4)
    assert our_loss(kind.load_from_checkpoint("trained.ckpt"), batch) == pytest.approx(trained, rel=1e-6)
