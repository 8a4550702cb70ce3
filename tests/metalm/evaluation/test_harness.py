import json
import logging
import math

import pytest
import torch
import yaml

import metalm
from metalm.cli.main import main
from tests import tiny
from tests.metalm.evaluation.references import ITEMS, encode, nats

pytest.importorskip("lm_eval")
BOS = "<|endoftext|>"


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, args, 0) for args in arguments]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_causal_lm(tmp_path_factory.mktemp("llama"), "llama", initializer_range=0.3)


@pytest.fixture(scope="module")
def peer(llama):
    from lm_eval.models.huggingface import HFLM

    return HFLM(llama, device="cpu", max_length=32)


def test_likelihoods_equal_those_of_the_harness_own_model(llama, peer):
    pairs = [(item["query"], f" {choice}") for item in ITEMS for choice in item["choices"]]
    pairs += [("", "the ferry left"), ("keeper wrote ", "ledger")]
    ours = metalm.harness_model(llama).loglikelihood(requests(*pairs))
    theirs = peer.loglikelihood(requests(*((BOS + context if context else "", rest) for context, rest in pairs)))
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], rel=1e-5)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def test_no_text_goes_unscored_where_a_token_spans_context_and_continuation(llama):
    # The harness's own model cuts the whole text's tokens at the context's length, and so scores only " Oban" here.
    ((ours, _),) = metalm.harness_model(llama).loglikelihood(requests(("the fer", "ry left Oban")))
    assert -ours == pytest.approx(nats(llama, "the", " ferry left Oban"), rel=1e-5)


def test_generation_equals_that_of_the_harness_own_model(llama, peer):
    model = metalm.harness_model(llama)
    (whole,) = model.generate_until(requests(("the ferry", {"until": [], "max_gen_toks": 12})))
    settings = {"until": [whole[-4:-2]], "max_gen_toks": 12, "do_sample": False, "temperature": 0.0}
    (ours,) = model.generate_until(requests(("the ferry", settings)))
    assert [ours] == peer.generate_until(requests((BOS + "the ferry", settings)))
    assert len(ours) < len(whole)


@pytest.fixture
def writes(llama):
    """Gives a harness model that writes these tokens, whatever it is asked."""

    def scripted(tokens, **generation):
        module = metalm.CausalLM(llama)
        module.model.generation_config.update(**generation)
        upcoming = iter(tokens)
        module.model.lm_head.register_forward_hook(
            lambda _, inputs, logits: torch.zeros_like(logits).index_fill(-1, torch.tensor(next(upcoming)), 99)
        )
        return metalm.harness_model(module)

    return scripted


def test_generation_stops_at_the_models_own_stop_ids(writes):
    tokens = encode("the ferry left")
    model = writes([*tokens, *tokens], eos_token_id=[0, tokens[-1]])
    assert model.generate_until(requests(("salt", {"max_gen_toks": 2 * len(tokens)}))) == ["the ferry"]


@pytest.mark.parametrize(("until", "expected"), [(["~"], "the"), (["~ ferry"], "the"), (["!"], "the ferry")])
def test_generation_stops_at_a_special_token_that_the_task_names(writes, until, expected):
    tokens = encode("the~ ferry")
    model = writes(tokens)
    model.tokenizer.add_special_tokens({"extra_special_tokens": ["~"]})
    settings = {"until": until, "max_gen_toks": len(tokens)}
    assert model.generate_until(requests(("salt", settings))) == [expected]


def test_contexts_that_lose_their_start_are_counted_and_named(llama, caplog):
    model = metalm.harness_model(llama, seq_len=16)
    long = " ".join(tiny.WORDS * 2)
    with caplog.at_level(logging.WARNING, "lightning.pytorch"):
        model.loglikelihood(requests((long, " left"), ("the ferry", " left")))
        model.generate_until(requests((long, {"max_gen_toks": 2}), ("the", {"max_gen_toks": 2})))
    assert caplog.text.count("1 of 2 requests lose the start of their context, to fit seq_len 16") == 2
    assert model.get_model_info()["truncated_requests"] == 2


def test_a_rolling_likelihood_scores_each_token_once(llama, peer):
    model = metalm.harness_model(llama, seq_len=32)
    short, empty = model.loglikelihood_rolling(requests(("the ferry left Oban",), ("",)))
    assert [short, empty] == pytest.approx([*peer.loglikelihood_rolling(requests(("the ferry left Oban",))), 0])

    uniform = metalm.CausalLM(llama)
    uniform.model.lm_head.weight.data.zero_()
    text = " ".join(tiny.WORDS * 4)
    (found,) = metalm.harness_model(uniform, {"url": "x"}, seq_len=32).loglikelihood_rolling(requests((text,)))
    assert found == pytest.approx(-len(model.tok_encode(text)) * math.log(len(tiny.tokenizer())), rel=1e-6)


def test_every_request_has_the_prefix(gpt2):
    ((found, _),) = metalm.harness_model(gpt2, {"source": "log"}).loglikelihood(requests(("the ferry", " left")))
    assert -found == pytest.approx(nats(gpt2, "the ferry", " left", "source: log |||"), rel=1e-6)


@pytest.mark.slow
def test_the_command_runs_a_task_and_agrees_with_evaluate(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": tiny.write_jsonl(tmp_path / "quiz.jsonl", ITEMS)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    (tmp_path / "quiz.yaml").write_text(yaml.safe_dump(task))
    main(["harness", llama, "quiz", "--include_path", str(tmp_path), "--metadata", "{source: log}", "--output", "out"])
    theirs = json.loads((tmp_path / "out/results.json").read_text())["results"]["quiz"]
    ours = metalm.evaluate(llama, {"quiz": ITEMS}, metadata={"source": "log"}).data["tasks"]["quiz"]
    assert (theirs["acc,none"], theirs["acc_norm,none"]) == (ours["accuracy"], ours["accuracy_norm"])
