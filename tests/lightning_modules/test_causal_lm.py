import math

import lightning as L
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules.batches import IGNORE, Kind
from lightning_modules import loss
from metalm import CausalLM, Lora, MetalmError
from tests import tiny
from tests.batches import chunks_of, data_module, tagged_records
from tests.training import Gradients, trainer

LLAMA = tiny.CONFIGS["llama"]
ARCHITECTURES = {name: {} for name in tiny.CONFIGS} | {
    "mistral": LLAMA | {"sliding_window": 5},
    "phi": LLAMA,
    "granite": LLAMA | {"logits_scaling": 0.25},
    "cohere": LLAMA | {"logit_scale": 3.0},
}


def reference_losses(model, chunk):
    """transformers' own losses for a chunk alone, for each token after the first."""
    tokens = torch.tensor([chunk.tokens])
    return torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:], reduction="none")


@pytest.mark.parametrize("path", ["per_chunk", "mask", "full"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_packed_losses_and_gradients_equal_transformers_on_each_chunk_alone(name, path, tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "BLOCK_ON_CPU", 1)
    monkeypatch.setattr(loss, "_LEAST_ROWS", 64)
    folder = tiny.save_causal_lm(tmp_path, name, initializer_range=0.2, **ARCHITECTURES[name])
    data = data_module(tiny.records(9, max_words=8), ["title"], batch_size=5)
    module = CausalLM(folder, loss="full" if path == "full" else "chunked")
    module.prepare(data.describe())
    assert (module._head is None) == (path == "full")
    assert module.runner.per_chunk or name == "gemma2"
    module.runner.per_chunk &= path != "mask"
    (batch,) = data.train_dataloader()
    assert batch.segment_ids.max() > 1
    losses = module(batch)
    (losses.total / 7).backward()

    plain = AutoModelForCausalLM.from_pretrained(folder)
    expected = torch.cat([reference_losses(plain, chunk)[chunk.targets[1:]] for chunk in chunks_of(batch)])
    (expected.sum() / 7).backward()
    torch.testing.assert_close(losses.each[batch.labels != IGNORE], expected.detach(), atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(module.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_chunked_loss_equals_cross_entropy_with_smoothing(autocast):
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 50), torch.randn(3, 5, 8, requires_grad=True)
    labels = torch.randint(50, (3, 5)).index_fill(1, torch.tensor([0]), IGNORE)
    with torch.autocast("cpu", enabled=autocast):
        ours = loss.head_loss(hidden, loss.Head(layer), labels, smoothing=0.1).total
    theirs = torch.nn.functional.cross_entropy(
        layer(hidden).flatten(0, 1), labels.flatten(), reduction="sum", label_smoothing=0.1
    )
    results = [[loss, *torch.autograd.grad(loss, [hidden, *layer.parameters()])] for loss in (ours, theirs)]
    torch.testing.assert_close(*results, **{"atol": 0.03, "rtol": 0.03} if autocast else {})


def test_the_default_loss_never_runs_the_head_on_a_batch(gpt2):
    module, data = CausalLM(gpt2), data_module(tiny.records())
    module.prepare(data.describe())
    module.model.lm_head.register_forward_hook(lambda *_: pytest.fail("full logits were built"))
    assert module(next(iter(data.train_dataloader()))).total > 0


def test_a_head_that_cannot_be_reproduced_takes_the_full_path(gpt2):
    module = CausalLM(gpt2)
    module.model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.clamp(max=30)))
    module.prepare(data_module(tiny.records()).describe())
    assert module._head is None


@pytest.mark.parametrize(
    ("name", "config"),
    [("mamba", {"hidden_size": 16, "num_hidden_layers": 1}), ("bloom", {"hidden_size": 16, "n_layer": 1, "n_head": 2})],
)
def test_a_model_that_a_mask_cannot_isolate_refuses_packing_and_is_right_without(name, config, tmp_path):
    module = CausalLM(folder := tiny.save_causal_lm(tmp_path, name, **config))
    with pytest.raises(MetalmError, match=r"data\.rows=buckets"):
        module.prepare(data_module(tiny.records()).describe())
    data = data_module(tiny.records(2, max_words=5), rows="max_length", seq_len=24)
    module.prepare(data.describe())
    (batch,) = data.train_dataloader()
    plain = AutoModelForCausalLM.from_pretrained(folder)
    assert module(batch).total.item() == pytest.approx(
        sum(reference_losses(plain, c).sum().item() for c in chunks_of(batch)), rel=1e-5
    )


@pytest.mark.parametrize(
    ("rows", "batch_size", "kind"),
    [
        ("packed", 1, L.Trainer),
        ("packed", 7, None),
        ("max_length", 3, None),
        ("buckets", 2, None),
        ("longest", 5, None),
    ],
)
def test_perplexity_is_over_text_tokens_however_they_are_batched(gpt2, rows, batch_size, kind):
    records, settings = tagged_records(), {"train_on": ["html"]}
    data = data_module(records, ["title", "html"], settings, validation=records, rows=rows, batch_size=batch_size)
    (logged,) = (trainer(kind) if kind else trainer()).validate(CausalLM(gpt2), data, verbose=False)

    plain = AutoModelForCausalLM.from_pretrained(gpt2)
    chunks = [
        c
        for batch in data_module(records, ["title", "html"], batch_size=1).train_dataloader()
        for c in chunks_of(batch)
    ]
    total = sum(reference_losses(plain, c)[[k == Kind.TEXT for k in c.kinds[1:]]].sum().item() for c in chunks)
    count = sum(len(tiny.tokenizer()(record["text"]).input_ids) for record in records)
    size = sum(len(record["text"].encode()) for record in records)
    expected = {
        "loss": total / count,
        "perplexity": math.exp(total / count),
        "bits_per_byte": total / size / math.log(2),
    }
    assert logged == pytest.approx(
        {f"val/{name}": value for name, value in (expected | {"tokens": count}).items()}, 1e-5
    )


@pytest.mark.parametrize("rows", ["packed", "buckets"])
def test_accumulation_gives_the_gradient_of_one_large_batch(gpt2, rows, both_planners):
    runs = []
    for batch_size, accumulation in ((6, 1), (2, 3)):
        settings = {"train_on": ["html"], "probability": 0.5}
        data = data_module(tagged_records(), ["html"], settings, batch_size=batch_size, rows=rows)
        trainer(callbacks=(seen := Gradients()), accumulate_grad_batches=accumulation).fit(CausalLM(gpt2), data)
        runs.append(seen.steps)
    assert len(runs[0]) > 1
    torch.testing.assert_close(*runs, atol=1e-5, rtol=1e-4)


def test_the_gradient_is_that_of_the_mean_loss(gpt2):
    data = data_module(tiny.records(3, max_words=9), batch_size=1, rows="max_length")
    trainer(callbacks=(seen := Gradients()), accumulate_grad_batches=4).fit(CausalLM(gpt2), data)
    plain, data.trainer = AutoModelForCausalLM.from_pretrained(gpt2), None
    torch.cat(
        [reference_losses(plain, c) for batch in data.train_dataloader() for c in chunks_of(batch)]
    ).mean().backward()
    torch.testing.assert_close(seen.steps, [{name: weight.grad for name, weight in plain.named_parameters()}])


def test_dropout_is_on_while_training_and_off_while_validating(tmp_path):
    module, modes = CausalLM(tiny.save_causal_lm(tmp_path / "m", embd_pdrop=0.5)), set()
    data = data_module(tiny.records(), validation_fraction=0.2)
    module.prepare(data.describe())
    module.model.transformer.drop.register_forward_hook(lambda m, *_: modes.add((module.trainer.training, m.training)))
    trainer(max_epochs=2).fit(module.eval(), data)
    assert modes == {(True, True), (False, False)}


def test_activation_checkpointing_gives_the_same_gradients(gpt2):
    runs = [Gradients(), Gradients()]
    for seen, setting in zip(runs, (False, True), strict=True):
        module = CausalLM(gpt2, activation_checkpointing=setting)
        trainer(max_steps=2, callbacks=seen).fit(module, data_module(tiny.records()))
    assert any(getattr(layer, "gradient_checkpointing", False) for layer in module.modules())
    torch.testing.assert_close(runs[0].steps, runs[1].steps)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_compiled_layers_give_the_same_gradients(name, tmp_path, monkeypatch):
    folder = tiny.save_causal_lm(tmp_path, name)
    graphs, original = [], torch.nn.Module.compile
    # Traced as a real compilation is, without the minute that a C++ compiler takes.
    monkeypatch.setattr(torch.nn.Module, "compile", lambda m: original(m, backend=lambda g, _: graphs.append(g) or g))
    runs = [Gradients(), Gradients()]
    for seen, setting in zip(runs, (False, True), strict=True):
        trainer(max_steps=2, callbacks=seen).fit(CausalLM(folder, compile=setting), data_module(tiny.records()))
    assert len(graphs) == 2  # All layers and batches share one for training, and one for validation.
    torch.testing.assert_close(runs[0].steps, runs[1].steps)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"lora": Lora(rank=2)}),
        ("llama", {"lora": Lora(rank=2)}),
        ("gpt_neox", {"optimizer": "adafactor"}),
    ],
)
def test_training_lowers_the_loss_and_the_export_gives_the_same_logits(name, settings, tmp_path):
    module = CausalLM(tiny.save_causal_lm(tmp_path / "m", name), learning_rate=1e-2, **settings)
    data = data_module(
        tiny.records(), ["url"], {"prefix_end": "<sep>", "special_tokens": ["<sep>"]}, validation_fraction=0.2
    )
    run = trainer(max_steps=10)
    before = run.validate(module, data, verbose=False)[0]["val/loss"]
    run.fit(module, data)
    assert run.validate(module, data, verbose=False)[0]["val/loss"] < before - 0.05
    run.save_checkpoint("last.ckpt")
    CausalLM.load_from_checkpoint("last.ckpt").export("export")
    ids = AutoTokenizer.from_pretrained("export")("url: a<sep> the ferry", return_tensors="pt").input_ids
    assert len(tiny.tokenizer()) in ids
    plain, report = AutoModelForCausalLM.from_pretrained("export", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(plain(ids).logits, module.model.eval()(ids).logits, atol=1e-4, rtol=1e-4)


def test_lora_leaves_the_pretrained_weights_alone(gpt2):
    module = CausalLM(gpt2, lora=Lora(rank=2))
    trainer(max_steps=1, callbacks=(seen := Gradients())).fit(module, data_module(tiny.records()))
    assert seen.steps[0]
    assert all("lora_" in name for name in seen.steps[0])


def test_a_model_from_a_config_takes_the_tokenizers_size():
    module = CausalLM(config={"model_type": "llama", **LLAMA})
    trainer(max_steps=1).fit(module, data_module(tiny.records()))
    assert module.model.lm_head.weight.shape[0] == module.model.config.vocab_size == len(tiny.tokenizer())


def test_mistakes_about_the_model_are_named(gpt2, tmp_path):
    with pytest.raises(MetalmError, match="seq_len is 129, and the model has 128 positions"):
        trainer().fit(CausalLM(gpt2), data_module(tiny.records(), seq_len=129))
    with pytest.raises(MetalmError, match="Did you mean 'n_layer'"):
        CausalLM(gpt2, config={"n_layers": 1})
    with pytest.raises(MetalmError, match="Cannot load the model"):
        CausalLM(tmp_path)


def test_pickled_weights_are_loaded_only_when_asked(gpt2, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(MetalmError, match="allow_pickle"):
        CausalLM(tmp_path)
    torch.testing.assert_close(CausalLM(tmp_path, allow_pickle=True).model.state_dict(), model.state_dict())


def test_a_new_models_config_is_checked_and_its_export_loads():
    with pytest.raises(MetalmError, match="Did you mean 'n_layer'"):
        CausalLM(config={"model_type": "gpt2", "n_layers": 1})
    module = CausalLM(config={"model_type": "phi3", "original_max_position_embeddings": 128, **LLAMA})
    module.prepare(data_module(tiny.records()).describe())
    module.export("export")
    torch.testing.assert_close(CausalLM("export").state_dict(), module.state_dict())


def test_a_router_loss_is_refused_rather_than_dropped():
    config = {"model_type": "mixtral", "output_router_logits": True, "num_key_value_heads": 1, **LLAMA}
    with pytest.raises(MetalmError, match="router loss"):
        CausalLM(config=config).prepare(data_module(tiny.records()).describe())


def test_data_without_a_tokenizer_takes_each_models_own(gpt2, tmp_path):
    other = tiny.save_causal_lm(tmp_path / "other", vocab_size=500)
    (joined := AutoTokenizer.from_pretrained(other)).add_tokens(["the ferry"])
    joined.save_pretrained(other)
    data = data_module(None, validation=[{"text": "the ferry"}], tokenizer=None)
    counts = [trainer().validate(CausalLM(folder), data, verbose=False)[0]["val/tokens"] for folder in (gpt2, other)]
    assert counts == [len(tiny.tokenizer().encode("the ferry")), 1]
