"""The published suites, on items of our own writing, against the task files of lm-evaluation-harness."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

import metalm
from metalm.cli.main import main
from metalm.evaluation.tasks import read_task
from tests import tiny
from tests.metalm.experiments.corpora import documents_file
from tests.metalm.experiments.watching import final_checkpoint


def lettered(texts, labels="ABCDE"):
    return {"text": texts, "label": list(labels[: len(texts)])}


def hellaswag(activity, first, second, endings, label):
    contexts = {"ctx_a": first, "ctx_b": second, "ctx": f"{first} {second}"}
    return {"activity_label": activity, **contexts, "endings": endings, "label": label}


def siqa(context, question, answers, label):
    columns = dict(zip(["answerA", "answerB", "answerC"], answers, strict=True))
    return {"context": context, "question": question, **columns, "label": label}


def winogrande(sentence, first, second, answer):
    return {"sentence": sentence, "option1": first, "option2": second, "answer": answer}


WIKI_ENDINGS = ["[substeps] Rinse it first.", "Fold it wet. [title] Wait.", "Sink  it. "]
# By the path of the harness's task file.
SUITES = {
    "hellaswag/hellaswag.yaml": [
        hellaswag("Rowing", "She takes the oars.", "she and Ann", ["row.", "melt.", "fly."], "0"),
        hellaswag("Boats", "[header] How to dry a sail [title] Hang it. [step] Use a line.", "", WIKI_ENDINGS, "2"),
    ],
    "arc/arc_easy.yaml": [
        {"id": "a", "question": "What floats?", "choices": lettered(["lead", "cork"]), "answerKey": "B"},
        {"id": "b", "question": "Tides follow", "choices": lettered(["gulls", "salt", "it"], "123"), "answerKey": "3"},
    ],
    "piqa/piqa.yaml": [
        {"goal": "Dry a sail.", "sol1": "Hang it up.", "sol2": "Sink it.", "label": 0},
        {"goal": "oar", "sol1": "can be eaten", "sol2": "can move a boat", "label": 1},
    ],
    "winogrande/default.yaml": [
        winogrande("The cork outlasted the nail, as the _ floats.", "cork", "nail", "1"),
        winogrande("The gull chased the tern, so _'s fish fell.", "the gull", "the tern", "2"),
    ],
    "mmlu/continuation/mmlu_high_school_physics.yaml": [
        {"question": " What floats? ", "subject": "high_school_physics", "choices": list("wxyz"), "answer": 2},
        {"question": "One and one?", "subject": "high_school_physics", "choices": list("1234"), "answer": 1},
    ],
    "openbookqa/openbookqa.yaml": [
        {"id": "a", "question_stem": "A ferry crosses", "choices": lettered(["water", "salt"]), "answerKey": "A"},
        {"id": "b", "question_stem": "What rusts?", "choices": lettered(["cork", "iron"]), "answerKey": " B"},
    ],
    "siqa/siqa.yaml": [
        siqa("The keeper missed the ferry.", "How does he feel?", ["cross", "salty", "glad"], "1"),
        siqa("The cook burnt the fish.", "What next?", ["sing", "row", "start again"], "3"),
    ],
    "super_glue/boolq/default.yaml": [
        {"passage": "Cork floats.", "question": "does cork sink", "idx": 0, "label": 0},
        {"passage": "Gulls eat fish.", "question": "do gulls eat", "idx": 1, "label": 1},
    ],
    "lambada/lambada_openai.yaml": [
        {"text": "The mast was tall. The gull landed on the mast"},
        {"text": '"Row," he said.\n\nSo she began to row'},
    ],
}
COMMONSENSE = {"question": "Where do gulls nest?", "question_concept": "gull", "answerKey": "E"}
COMMONSENSE["choices"] = lettered(["ledger", "oven", "oar", "cloud", "cliff"])


def harness_task(path, records):
    """The harness's own task, with these records for its data."""
    tasks = pytest.importorskip("lm_eval.tasks")
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(Path(tasks.__file__).parent / path, resolve_func=True, recursive=True)
    rows = datasets.Dataset.from_list(records)
    splits = datasets.DatasetDict(dict.fromkeys(["train", "dev", "validation", "test"], rows))
    task = ConfigurableTask(config=config | {"custom_dataset": lambda **_: splits, "num_fewshot": 0})
    task.build_all_requests()
    return task


def questions(records):
    return [(item.prompts(), item.question.gold) for item in read_task("suite", records).items]


@pytest.mark.parametrize("path", SUITES)
def test_prompts_and_right_answers_are_those_of_the_harness(path):
    task = harness_task(path, SUITES[path])
    for number, (prompts, gold) in enumerate(questions(SUITES[path])):
        requests = [request for request in task.instances if request.doc_id == number]
        assert prompts == [request.args for request in requests]
        favours_ours = [(0.0 if choice == gold else -9.0, True) for choice in range(len(requests))]
        assert task.process_results(requests[0].doc, favours_ours)["acc"] == 1


def test_commonsense_qa_has_the_harness_answer_and_scores_its_text():
    task = harness_task("commonsense_qa/default.yaml", [COMMONSENSE])
    ((prompts, gold),) = questions([COMMONSENSE])
    assert prompts[gold] == ("Question: Where do gulls nest?\nAnswer:", " cliff")
    assert f"\n{task.doc_to_target(COMMONSENSE)}. cliff\n" in task.instances[0].args[0]


@pytest.mark.slow
def test_losses_and_accuracies_are_those_of_the_harness_own_model(tmp_path):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    folder = tiny.save_causal_lm(tmp_path, "llama", initializer_range=0.3, max_position_embeddings=256)
    peer = huggingface.HFLM(folder, device="cpu")
    results = metalm.evaluate(folder, SUITES).items.groupby("task")
    for path, records in SUITES.items():
        task = harness_task(path, records)
        for number, ours in enumerate(results.get_group(path).itertuples()):
            requests = [request for request in task.instances if request.doc_id == number]
            after_bos = [Instance("loglikelihood", {}, (f"<|endoftext|>{r.args[0]}", r.args[1]), 0) for r in requests]
            theirs = peer.loglikelihood(after_bos, disable_tqdm=True)
            figures = task.process_results(requests[0].doc, theirs)
            assert ours.nll == pytest.approx(-theirs[questions(records)[number][1]][0], rel=1e-4)
            assert (ours.correct, ours.correct_norm) == (figures["acc"], figures.get("acc_norm", ours.correct_norm))


@pytest.mark.parametrize("path", SUITES)
def test_a_suite_reads_alike_from_parquet_csv_and_a_data_frame(tmp_path, path):
    frame = pd.DataFrame(SUITES[path])
    frame.to_parquet(tmp_path / "suite.parquet")
    frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell).to_csv("a.csv", index=False)
    for source in (tmp_path / "suite.parquet", "a.csv", pd.read_parquet(tmp_path / "suite.parquet")):
        assert questions(source) == questions(SUITES[path])


def test_other_published_spellings_of_the_answer_are_read():
    boolq = SUITES["super_glue/boolq/default.yaml"]
    google = [{"passage": row["passage"], "question": row["question"], "answer": bool(row["label"])} for row in boolq]
    assert questions(google) == questions([row | {"answer": str(row["answer"])} for row in google]) == questions(boolq)
    mmlu = SUITES["mmlu/continuation/mmlu_high_school_physics.yaml"]
    named = datasets.Dataset.from_list(mmlu).cast_column("answer", datasets.ClassLabel(names=list("ABCD")))
    assert questions(named) == questions([row | {"answer": "ABCD"[row["answer"]]} for row in mmlu]) == questions(mmlu)


def test_mmlu_has_its_heading_first_and_then_shots_of_the_same_subject():
    records = [
        {"question": f"{subject} {number}?", "subject": subject, "choices": ["a", "b"], "answer": 1}
        for subject in ("tides", "knots", "sails")
        for number in range(2)
    ]
    item = read_task("mmlu", records, shots=1).items[2]
    heading = "The following are questions (with answers) about knots.\n\n"
    assert item.prompts()[0].context == f"{heading}Question: knots 1?\nAnswer: b\n\nQuestion: knots 0?\nAnswer:"
    assert item.group == "knots"


def test_a_text_with_other_columns_is_not_taken_for_lambada():
    with pytest.raises(metalm.MetalmError, match="an item needs"):
        read_task("reviews", [{"text": "A fine ferry", "label": 1}])


def test_a_test_split_without_answers_gives_way_to_the_validation_split(gpt2):
    records = SUITES["piqa/piqa.yaml"]
    Path("piqa").mkdir()
    tiny.write_jsonl(Path("piqa/test.jsonl"), [record | {"label": -1} for record in records])
    with pytest.raises(
        metalm.MetalmError, match=r"(?s)test.jsonl, line 1: `label` is -1.*a split that has the answers"
    ):
        read_task("piqa", "piqa/test.jsonl")
    tiny.write_jsonl(Path("piqa/validation.jsonl"), records)
    assert questions("piqa") == questions(records)
    main(["evaluate", gpt2, "piqa={name: piqa}", "--output", "out"])
    assert "(validation)" in json.loads(Path("out/report.json").read_text())["setup"]["tasks"]


def test_a_data_set_without_a_test_split_is_scored_on_its_validation_split():
    first, second = SUITES["siqa/siqa.yaml"]
    Path("siqa").mkdir()
    tiny.write_jsonl(Path("siqa/train.jsonl"), [first])
    tiny.write_jsonl(Path("siqa/validation.jsonl"), [second])
    assert questions(metalm.HubDataset("siqa")) == questions([second])
    with pytest.raises(metalm.MetalmError, match="no split 'test'"):
        read_task("siqa", metalm.HubDataset("siqa", split="test"))


@pytest.mark.slow
def test_an_experiment_scores_the_suites_as_evaluate_does(gpt2, tmp_path):
    sources = {name: SUITES[path] for name, path in (("piqa", "piqa/piqa.yaml"), ("wino", "winogrande/default.yaml"))}
    tasks = {name: tiny.write_jsonl(tmp_path / f"{name}.jsonl", records) for name, records in sources.items()}
    path = documents_file(tmp_path, gpt2, arms={"none": "absent", "real": "real"}, seeds=[0], tasks=tasks, shots=1)
    summary = metalm.experiment(path).tables["summary"]
    alone = metalm.evaluate(final_checkpoint(Path("runs/experiment/none/seed-0")), tasks, shots=1, metadata={})
    for name, figures in alone.data["tasks"].items():
        assert summary[name][0] == pytest.approx(figures["bits_per_byte"], rel=1e-5)
