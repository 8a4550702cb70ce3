import hashlib
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import metalm
from lightning_modules.attention.packed import BranchingBatch, sees_ancestors
from metalm.cli.main import main
from metalm.evaluation.tasks import read_task
from metalm.evaluation.trees import Layout, Request, collate, plan_batches
from tests import tiny
from tests.metalm.evaluation.references import ITEMS, encode, nats, plain_model, token_losses

_OTHER_MODELS = {
    "mpt": {"d_model": 32, "n_heads": 2, "n_layers": 2, "max_seq_len": 128},
    "gpt_neo": {"hidden_size": 32, "num_heads": 2, "num_layers": 2, "attention_types": [[["global", "local"], 1]]}
    | {"window_size": 40},
    "mamba": {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 1},
}


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gemma2", *_OTHER_MODELS])
def test_figures_equal_those_of_one_text_at_a_time(tmp_path, model_type):
    folder = tiny.save_causal_lm(tmp_path, model_type, initializer_range=0.2, **_OTHER_MODELS.get(model_type, {}))
    far_apart = {"query": "salt marsh and", "choices": ["at dawn " * 24 + "left", "the Oban", "at Oban"], "gold": 1}
    items = [*ITEMS, far_apart]
    losses = [np.array([nats(folder, item["query"], f" {choice}") for choice in item["choices"]]) for item in items]
    right = [own[item["gold"]] for own, item in zip(losses, items, strict=True)]
    size = sum(len(f" {item['choices'][item['gold']]}".encode()) for item in items)

    report = metalm.evaluate(folder, {"quiz": items})

    assert report.items["nll"].tolist() == pytest.approx(right, rel=1e-4)
    figures = report.data["tasks"]["quiz"]
    pairs = list(zip(losses, items, strict=True))
    assert figures["accuracy"] == np.mean([own.argmin() == item["gold"] for own, item in pairs])
    by_character = [(own / list(map(len, item["choices"]))).argmin() == item["gold"] for own, item in pairs]
    assert figures["accuracy_norm"] == np.mean(by_character)
    assert figures["bits_per_byte"] == pytest.approx(sum(right) / size / math.log(2), rel=1e-4)


@given(
    st.lists(st.tuples(st.lists(st.integers(1, 2), min_size=1, max_size=12), st.integers(1, 12)), min_size=1),
    st.booleans(),
    st.booleans(),
)
def test_each_target_is_predicted_once_from_exactly_its_own_past(texts, packs, branches):
    requests = [Request(np.array([0, *tokens]), min(first, len(tokens))) for tokens, first in texts]
    layout = Layout(seq_len=16, batch_tokens=32, packs=packs, branches=packs and branches, fixed_shapes=True)
    seen = []
    for planned in plan_batches(requests, layout):
        batch, targets = collate(planned, requests, pad_id=9)
        assert batch.input_ids.shape == (2, 16)
        for request, place in zip(*targets, strict=True):
            row, column = divmod(place, 16)
            if isinstance(batch, BranchingBatch):
                past = sees_ancestors(batch.branch_ends)[row, 0, column]
            else:
                past = batch.segment_ids[row] == batch.segment_ids[row, column]
                past[column + 1 :] = False
            assert batch.position_ids[row, past].tolist() == list(range(past.sum()))
            seen.append((request, [*batch.input_ids[row, past].tolist(), batch.labels[row, column].item()]))
    expected = [
        (number, tokens[: stop + 1].tolist())
        for number, (tokens, first) in enumerate(requests)
        for stop in range(first, len(tokens))
    ]
    assert sorted(seen) == sorted(expected)


def test_a_query_is_computed_once_for_all_its_choices(gpt2):
    module = metalm.CausalLM(gpt2)
    batches = []
    module.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    metalm.evaluate(module, {"quiz": ITEMS[:1]})
    (batch,) = batches
    assert (batch.input_ids == encode(" ferry")[0]).sum() == 1


def test_a_cloze_is_right_if_each_token_is_the_likeliest(gpt2):
    query = "the ferry left Oban"
    likeliest = plain_model(gpt2)(torch.tensor([[0, *encode(query)]])).logits[0, -1].argmax()
    word = tiny.tokenizer().decode(likeliest).strip()
    items = [
        {"query": query, "choices": [word], "gold": 0},
        {"query": query, "answer": f"{word} marsh"},
        {"query": query, "choices": ["marsh"]},
    ]
    assert metalm.evaluate(gpt2, {"cloze": items}).items["correct"].tolist() == [True, False, False]


def test_minimal_pairs_are_whole_sentences_and_are_reported_by_group(gpt2):
    pairs = [
        {"UID": "order", "sentence_good": "the ferry left", "sentence_bad": "the left ferry"},
        {"UID": "order", "sentence_good": "gulls circled over", "sentence_bad": "over circled gulls"},
        {"UID": "same", "sentence_good": "the keeper wrote", "sentence_bad": "the keeper wrote"},
    ]
    report = metalm.evaluate(gpt2, {"pairs": pairs})
    good, bad = ([nats(gpt2, "", pair[name]) for pair in pairs] for name in ("sentence_good", "sentence_bad"))
    assert report.items["nll"].tolist() == pytest.approx(good, rel=1e-5)
    assert report.items["bytes"].tolist() == [14, 18, 16]
    order = report.data["tasks"]["pairs"]["groups"]["order"]
    assert order["accuracy"] == np.mean(np.less(good, bad)[:2])
    assert "in 1 items the likeliest choices tie" in repr(report)


def test_metadata_is_the_items_own_or_the_given_or_none(gpt2, tmp_path):
    module = metalm.CausalLM(gpt2)
    config = metalm.MetadataConfig(["source", "title"], probability=0.5, separator=" ; ")
    module.prepare(metalm.MetadataDataModule(tokenizer=gpt2, seq_len=64, metadata=config).describe())
    module.export(tmp_path / "export")
    items = [ITEMS[0] | {"source": "log", "title": "Oban"}, ITEMS[0]]

    def check(metadata, *prefixes):
        expected = [nats(gpt2, ITEMS[0]["query"], " dawn", prefix) for prefix in prefixes]
        for model in (module, tmp_path / "export"):
            found = metalm.evaluate(model, {"quiz": items}, metadata=metadata).items["nll"]
            assert found.tolist() == pytest.approx(expected, rel=1e-6)

    check(None, "source: log ; Title: Oban |||", "")
    check({}, "", "")
    check({"source": "letter"}, "source: letter |||", "source: letter |||")
    with pytest.raises(metalm.MetalmError, match="Did you mean 'source'"):
        metalm.evaluate(module, {"quiz": items}, metadata={"sorce": "log"})


def test_scoring_leaves_a_module_as_it_was(gpt2):
    module = metalm.CausalLM(gpt2)
    metalm.evaluate(module, {"quiz": ITEMS}, metadata={"source": "log"})
    assert module.description is None
    assert module.model.training
    metalm.evaluate(module, {"quiz": ITEMS}, metadata={"title": "Oban"})


def test_shots_are_solved_items_other_than_the_one_asked(gpt2):
    first, second = ITEMS[0], ITEMS[3]
    solved = ["the ferry left Oban at dawn\n\n", "gulls circled over salt marsh\n\n"]
    expected = [nats(gpt2, solved[1] + first["query"], " dawn"), nats(gpt2, solved[0] + second["query"], " marsh")]
    report = metalm.evaluate(gpt2, {"quiz": [first, second, first | {"id": "copy"}]}, shots=1)
    assert report.items["nll"].tolist() == pytest.approx([*expected, expected[0]], rel=1e-5)
    report = metalm.evaluate(gpt2, {"quiz": [first]}, shots=1, shots_from={"quiz": [second]})
    assert report.items["nll"].tolist() == pytest.approx(expected[:1], rel=1e-5)
    with pytest.raises(metalm.MetalmError, match="only 1 other examples"):
        metalm.evaluate(gpt2, {"quiz": [first, second]}, shots=2)


def test_a_long_query_loses_its_start_and_keeps_the_prefix(gpt2):
    query = " ".join(tiny.WORDS[:15] * 3)
    report = metalm.evaluate(gpt2, {"long": [{"query": query, "answer": "dawn"}]}, metadata={"url": "x"}, seq_len=24)
    opening = [0, *encode("url: x |||"), *encode(" ")]
    tokens = opening + encode(f"{query} dawn")[len(opening) - 25 :]
    assert report.items["nll"][0] == pytest.approx(float(token_losses(gpt2, tokens)[-1]), rel=1e-5)
    assert "1 items lost their start" in repr(report)
    with pytest.raises(metalm.MetalmError, match=r"(?s)the answer has \d+ tokens.*Raise seq_len"):
        metalm.evaluate(gpt2, {"long": [{"query": "the", "answer": query}]}, seq_len=24)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"question": "a", "options": ["b"]}, "an item needs `query`"),
        ({"query": "a", "choices": ["b", "c"], "gold": 2}, "index, 0 to 1"),
        ({"query": "a", "choices": ["b", "c"], "gold": -1}, "index, 0 to 1"),
        ({"query": "a", "choices": ["b", "c"], "gold": True}, "index, 0 to 1"),
        ({"query": "a", "choices": ["b", "c"]}, "`gold` is None"),
        ({"query": "a", "choices": "b, c", "gold": 0}, "Write a JSON list"),
        ({"query": "a", "choices": {"text": ["b"]}, "gold": 0}, "must be a list"),
        ({"query": "a", "choices": ["b", " "], "gold": 0}, "is empty"),
        ({"sentence_good": "a", "sentence_bad": None}, "is not text"),
    ],
)
def test_a_bad_item_is_named(tmp_path, item, message):
    with pytest.raises(metalm.MetalmError, match=f"quiz.jsonl, line 2: .*{message}"):
        read_task("quiz", tiny.write_jsonl(tmp_path / "quiz.jsonl", [ITEMS[0], item]))


def test_tables_give_the_same_items(tmp_path):
    frame = pd.DataFrame(ITEMS)
    frame.to_parquet(tmp_path / "quiz.parquet")
    frame.assign(choices=frame["choices"].map(json.dumps)).to_csv(tmp_path / "quiz.csv", index=False)
    with_arrays = pd.read_parquet(tmp_path / "quiz.parquet").to_dict("records")
    expected = [(item["id"], [(item["query"], f" {text}") for text in item["choices"]], item["gold"]) for item in ITEMS]
    for source in (frame, with_arrays, tmp_path / "quiz.parquet", tmp_path / "quiz.csv"):
        assert [(item.id, item.prompts(), item.question.gold) for item in read_task("", source).items] == expected


def test_max_items_are_spread_over_the_source():
    assert [item.id for item in read_task("quiz", ITEMS, max_items=2).items] == ["a", "c"]
    assert len(read_task("quiz", ITEMS, max_items=9).items) == 5


def test_the_command_writes_the_report_and_each_item(gpt2, tmp_path, capsys):
    source = tiny.write_jsonl(tmp_path / "quiz.jsonl", ITEMS)
    main(["evaluate", gpt2, source, f"again={source}", "--metadata", "{source: log}", "--output", "out"])
    assert "with the metadata source: log" in " ".join(capsys.readouterr().out.split())
    assert list(json.loads((tmp_path / "out/report.json").read_text())["tasks"]) == ["quiz", "again"]
    first = pd.read_csv(tmp_path / "out/report_tables/items.csv").iloc[0]
    assert first["nll"] == pytest.approx(nats(gpt2, ITEMS[0]["query"], " dawn", "source: log |||"), rel=1e-6)


def test_ids_stay_numbers_and_the_report_says_what_was_run(gpt2):
    items = [{"id": number, "query": "the ferry", "choices": ["left", "salt"], "gold": 0} for number in (7, 3)]
    report = metalm.evaluate(gpt2, {"quiz": items})
    assert report.items["id"].tolist() == [7, 3]
    assert report.data["answer"].startswith("The accuracy is")
    assert report.data["setup"]["model"].startswith(f".../{gpt2.rpartition('/')[2]}: gpt2")
    assert f"metalm {metalm.__version__}" in report._repr_html_()


def test_other_benchmarks_layouts_are_not_scored_as_something_else():
    with pytest.raises(metalm.MetalmError, match="Name the list `choices`"):
        read_task("quiz", [{"query": "the ferry", "options": ["left", "salt"], "answer": 0}])


@pytest.mark.parametrize("query", ["the ferry", "the ferry ", "the ferry   "])
@pytest.mark.parametrize("choice", ["left", " left", "  left"])
def test_one_space_joins_a_query_and_a_choice(query, choice):
    records = [
        {"query": query, "choices": [choice, "salt"], "gold": 0},
        {"query": query, "answer": choice},
        {"context": query, "continuation": choice},
        {"context_options": [query, "salt"], "continuation": choice, "gold": 0},
    ]
    assert {item.prompts()[0] for item in read_task("quiz", records).items} == {("the ferry", " left")}


@pytest.mark.parametrize(
    ("query", "answer"), [("Answer:\n", "fish"), ("if salt:\n", "    row()"), ("Answer:", "\tfish")]
)
def test_a_line_break_or_a_tab_at_the_join_gets_no_space(query, answer):
    (item,) = read_task("quiz", [{"query": query, "answer": answer}]).items
    assert item.prompts() == [(query, answer)]


def test_several_contexts_are_judged_by_the_loss_of_their_one_continuation(gpt2):
    contexts = ["the ferry left", "gulls circled over the salt"]
    losses = [nats(gpt2, context, " marsh at dawn") for context in contexts]
    items = [{"context_options": contexts, "continuation": "marsh at dawn", "gold": gold} for gold in (0, 1)]
    results = metalm.evaluate(gpt2, {"quiz": items}).items
    assert results["nll"].tolist() == pytest.approx(losses, rel=1e-5)
    assert results["correct"].tolist() == results["correct_norm"].tolist() == [loss == min(losses) for loss in losses]
    assert results["bytes"].tolist() == [14, 14]


@pytest.fixture(scope="module")
def spanning(tmp_path_factory):
    """A model whose tokenizer has the token ": C", and a function that gives the loss of its last tokens."""
    pieces = ["<s>", "Q", ":", " ", "A", "C", " A", " C", ": C"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [(" ", "A"), (" ", "C"), (":", " C")]))
    backend.decoder = decoders.Fuse()
    folder = tiny.save_causal_lm(tmp_path_factory.mktemp("spanning"), "llama", initializer_range=0.3)
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>").save_pretrained(folder)

    def loss(context, targets):
        return float(token_losses(folder, list(map(pieces.index, ["<s>", *context, *targets])))[-len(targets) :].sum())

    return folder, loss


def test_if_a_token_spans_the_join_every_choice_pays_for_the_same_text(spanning):
    folder, loss = spanning
    items = [{"query": "Q:", "choices": ["A", "C"], "gold": gold} for gold in (0, 1)]
    items += [{"context_options": ["Q:", "QA"], "continuation": "C", "gold": gold} for gold in (0, 1)]
    results = metalm.evaluate(folder, {"quiz": items}).items
    expected = [loss("Q", [":", " A"]), loss("Q", [": C"]), loss("Q:", [" C"]), loss("QA", [" C"])]
    assert results["nll"].tolist() == pytest.approx(expected, rel=1e-5)
    assert results["bytes"].tolist() == [3, 3, 2, 2]


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([str, str.upper]), st.integers(0, 2))), st.integers(0, 9))
def test_no_wording_of_an_items_question_is_among_its_shots(variants, seed):
    variants = [*((number, str, 0) for number in range(6)), *variants]
    records = [
        {"query": case(f"question {number}?"), "choices": ["yes", f"wrong {wrong}"], "gold": 0}
        for number, case, wrong in variants
    ]
    for shots_from in (None, records):
        items = read_task("quiz", records, shots=3, shots_from=shots_from, seed=seed).items
        for item, (number, _, _) in zip(items, variants, strict=True):
            context = item.prompts()[0].context.lower()
            assert (context.count(f"question {number}?"), context.count("? yes\n\n")) == (1, 3)


@pytest.mark.parametrize("query", ["", "Which is right?"])
def test_where_the_query_asks_nothing_the_shots_share_no_choice_with_the_item(query):
    pairs = [["gulls", "salt"], ["gulls", "marsh"], ["ferry", "ledger"]]
    items = read_task("quiz", [{"query": query, "choices": pair, "gold": 0} for pair in pairs], shots=1).items
    assert [item.shots.split()[-1] for item in items] == ["ferry", "ferry", "gulls"]


def test_a_result_is_not_reused_from_an_earlier_release_or_for_other_prompts():
    # That release named a result by its records alone, and scored a token that spans query and choice otherwise.
    earlier = json.dumps([[record.get("id", number), record] for number, record in enumerate(ITEMS)])
    digests = [read_task("quiz", ITEMS, shots=shots, seed=seed).digest for shots, seed in ((0, 0), (2, 0), (2, 1))]
    assert len({*digests, hashlib.sha256(earlier.encode()).hexdigest()[:32]}) == 4
    assert read_task("renamed", ITEMS, seed=1).digest == digests[0]


def test_the_weights_leave_the_device_once_however_many_tasks_there_are(gpt2, monkeypatch):
    moves = []
    monkeypatch.setattr(metalm.CausalLM, "cpu", lambda module: moves.append(module))
    metalm.evaluate(gpt2, {"one": ITEMS, "two": ITEMS})
    assert len(moves) == 1
