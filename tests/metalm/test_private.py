"""G16: every command is given secrets wherever it can take one, and every file that it writes is searched."""

import base64
import gzip
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import fsspec
import pandas as pd
import pytest
import torch
import yaml
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.loggers import CSVLogger

import metalm
from metalm.cli.main import main
from tests import tiny, tiny_tasks
from tests.remote.servers import Site, serving
from tests.training import trainer

SECRET = "hunter2"
FOLDER = "client-acme"
ITEMS = [{"query": "the ferry", "choices": [" left", " wrote"], "gold": number % 2} for number in range(4)]


class Vault(MemoryFileSystem):
    """A bucket whose URLs hold a password, as those of SFTP do."""

    protocol = "vault"
    store = {}  # noqa: RUF012
    pseudo_dirs = [""]  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(re.sub(r"^vault://([^/]*@)?", "", str(path)))


class Notifying(metalm.CausalLM):
    def __init__(self, api_token: str = "", report_to: str = "", service: dict | None = None, **settings):
        super().__init__(**settings)


class Fetched(metalm.MetadataDataModule):
    def __init__(self, password: str = "", **settings):
        super().__init__(**settings)
        self.save_hyperparameters("password")


class Tracker(CSVLogger):
    def __init__(self, save_dir: str, api_key: str = "", tracking_uri: str = ""):
        super().__init__(save_dir)


@pytest.fixture
def urls(monkeypatch):
    """A file's URL by its name. Each has its secret in another place."""
    monkeypatch.setenv("METALM_CACHE", str(Path("cache").resolve()))
    fsspec.register_implementation("vault", Vault, clobber=True)
    Vault.store.clear()

    def lines(rows):
        return "".join(f"{json.dumps(row)}\n" for row in rows).encode()

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("part.jsonl", lines(tiny.records(6, seed=3)))
    with serving(Site()) as site:
        site.files = {
            "/train.jsonl": lines(tiny.records(16)) + b"a broken line\n",
            "/held.jsonl": lines(tiny.records(6, seed=1)),
            "/items.jsonl": lines(ITEMS),
            "/examples.jsonl": lines(tiny_tasks.examples(8)),
            "/packed.zip": archive.getvalue(),
        }
        Vault().pipe_file("/box/corpus/more.jsonl", lines(tiny.records(6, seed=2)))
        host = site.url.removeprefix("http://")
        yield {
            "train": f"http://ann:{SECRET}@{host}/train.jsonl?sig={SECRET}",
            "held": f"http://{SECRET}@{host}/held.jsonl",
            "items": f"http://{host}/items.jsonl?Signature=a/{SECRET}",
            "examples": f"http://{SECRET}@{host}/examples.jsonl?token={SECRET}",
            "packed": f"zip://part.jsonl::http://{host}/packed.zip?sig={SECRET}",
            "bucket": f"vault://ann:{SECRET}@box",
        }


def contents(name, content):
    """A file's bytes, and those of whatever is packed or encoded in it."""
    yield content
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            yield from map(archive.read, archive.namelist())
    elif name.endswith(".gz"):
        yield gzip.decompress(content)
    elif name.endswith(".parquet"):
        yield pd.read_parquet(io.BytesIO(content)).to_csv().encode()
    elif name.endswith(".html"):
        yield from map(base64.b64decode, re.findall(rb'base64,([^"]+)', content))


def written():
    files = {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    return files | {f"vault:{name}": file.getvalue() for name, file in Vault.store.items()}


def holding(text, files):
    return sorted(
        name
        for name, content in files.items()
        if text in name or any(text.encode() in part for part in contents(name, content))
    )


def flags(**settings):
    return [f"--{name}={json.dumps(value)}" for name, value in settings.items()]


@pytest.mark.slow
def test_no_command_writes_a_secret_and_no_export_or_report_a_folder(urls, gpt2, tmp_path, monkeypatch, capsys, caplog):
    inputs = tmp_path / FOLDER
    base = str(shutil.copytree(gpt2, inputs / "base"))
    local = tiny.write_jsonl(inputs / "held.jsonl", tiny.records(6, seed=4))
    local_items = tiny.write_jsonl(inputs / "items.jsonl", ITEMS)
    classifier = tiny_tasks.save_model(inputs / "classifier", "classification")
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": local_items}}}
    task |= {"test_split": "test", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
    (inputs / "quiz.yaml").write_text(yaml.safe_dump(task))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", inputs / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("metalm.demo.demo_records", lambda: tiny.records(200, max_words=6))
    bucket = urls["bucket"]
    own = {"api_token": SECRET, "report_to": urls["held"], "service": {"headers": {"Authorization": SECRET}}}
    model = {"class_path": f"{__name__}.Notifying", "init_args": {"name_or_path": base, "lora": {"rank": 2}, **own}}
    sources = {"web": urls["train"], "packed": urls["packed"], "bucket": f"{bucket}/corpus"}
    data = {"mixture": {name: {"source": url} for name, url in sources.items()}, "on_bad_record": "skip"}
    data |= {"validation": {"web": urls["held"], "local": local}, "test": [urls["held"]], "password": SECRET}
    data |= {"seq_len": 64, "batch_size": 2, "metadata": {"keys": ["source"]}}
    data = {"class_path": f"{__name__}.Fetched", "init_args": data}
    tracker = {"save_dir": "tracked", "api_key": SECRET, "tracking_uri": urls["train"]}
    tracked = flags(**{"trainer.logger": {"class_path": f"{__name__}.Tracker", "init_args": tracker}})
    run = [*flags(model=model, data=data), "--trainer.max_steps=1", "--trainer.accelerator=cpu"]
    checkpoint = f"{bucket}/runs/first/checkpoints/step-00000001.ckpt"
    second = str(tmp_path / "runs/second/checkpoints/step-00000002.ckpt")
    on_cpu = "--trainer.accelerator=cpu"
    arms = {
        "absent": "absent",
        "other": {"model.report_to": urls["train"], "model.api_token": SECRET, "data.test": local},
    }
    study = flags(arms=arms, seeds=[0], tasks={"web": urls["items"], "local": local_items}, curve_points=1)
    classifying = ["--model=metalm.SequenceClassifier", f"--model.name_or_path={classifier}", "--data.seq_len=32"]
    classifying = ["--data=metalm.ClassificationDataModule", *classifying, "--data.labels=[low,high]"]
    commands = [
        ["prepare", *run],
        ["inspect", *run],
        ["fit", *run, "--trainer.run_name=first", f"--trainer.default_root_dir={bucket}/runs"],
        ["fit", *run, *tracked, "--trainer.run_name=second", "--trainer.max_steps=2", f"--ckpt_path={checkpoint}"],
        ["validate", *run, f"--ckpt_path={checkpoint}"],
        ["test", *run, *tracked],
        ["export", second, "shared/export"],
        ["export", second, "shared/adapters", "--adapters=true"],
        ["export", checkpoint, f"{bucket}/shared/export"],
        ["generate", f"{bucket}/shared/export", "--max_new_tokens=1"],
        ["compare", second, *flags(data=data), on_cpu, "--each_key=false", "--output=shared/compare"],
        ["score", checkpoint, urls["held"], on_cpu, "--output=shared/scores.csv"],
        ["evaluate", second, urls["items"], f"local={local_items}", on_cpu, "--output=shared/evaluate"],
        ["attribute", checkpoint, urls["held"], "source", on_cpu, "--output=shared/attribute"],
        ["harness", base, "quiz", f"--include_path={inputs}", on_cpu, "--output=shared/harness"],
        ["experiment", *run, *study, "--trainer.max_steps=2", f"--branch_from={checkpoint}"],
        ["report", "runs/experiment", "--output=shared/report"],
        ["annotate", urls["held"], "shared/annotated.jsonl.gz"],
        ["predict", *classifying, f"--data.test={urls['examples']}", on_cpu, "--output=shared/predictions.jsonl"],
        ["demo", f"--model={base}", "--steps=1", "--accelerator=cpu"],
        [
            "doctor",
            "--config=causal_lm",
            f"--model.name_or_path={base}",
            f"--data.train={urls['held']}",
            "--data.seq_len=64",
        ],
        ["cache"],
    ]
    for command in commands:
        main(command)
    printed = capsys.readouterr()
    main(["--help"])
    assert {name for name, *_ in commands} == set(re.findall(r"^  (\w+)  ", capsys.readouterr().out, re.MULTILINE))

    files = written()
    assert holding("/held.jsonl", files), "The search must find what is there."
    shared = {name: content for name, content in files.items() if "shared/" in name or "/report" in name}
    assert holding(SECRET, files) == []
    assert SECRET not in printed.out + printed.err + caplog.text
    assert holding(FOLDER, shared) + holding(str(tmp_path), shared) == []


def test_a_run_resumes_with_a_renewed_signature_and_forgets_one_that_a_release_stored(urls, gpt2):
    def fit(steps, secret):
        data = Fetched(secret, train=urls["train"].replace(SECRET, secret), seq_len=64, on_bad_record="skip")
        module = Notifying(secret, urls["held"].replace(SECRET, secret), name_or_path=gpt2)
        run = trainer(max_steps=steps, run_name="news", logger=True, enable_checkpointing=True, limit_val_batches=0)
        run.fit(module, data)
        return run.ckpt_path

    fit(1, SECRET)
    assert not holding(SECRET, written())
    first = Path("runs/news/checkpoints/step-00000001.ckpt")
    checkpoint = torch.load(first, weights_only=True)
    del checkpoint["metalm"]["identity"]
    checkpoint["metalm"]["format_version"] = 2
    checkpoint["metalm"]["constructor"]["arguments"] |= {"api_token": SECRET, "report_to": urls["held"]}
    torch.save(checkpoint, first)
    assert fit(2, f"{SECRET}-renewed").endswith(first.name)
    assert holding(SECRET, written()) == [str(first)]


def test_an_error_names_a_url_without_its_secrets(urls):
    with pytest.raises(metalm.MetalmError, match=r"no checkpoint at vault://box/none\.ckpt") as refusal:
        metalm.CausalLM.load_from_checkpoint(f"{urls['bucket']}/none.ckpt")
    assert SECRET not in str(refusal.value)


def test_a_values_control_characters_reach_no_figure_and_no_terminal(gpt2, recwarn):
    records = [record | {"source": f"{record['source']}\x1b[2J\x07"} for record in tiny.records(6)]
    report = metalm.attribute(gpt2, records, "source")
    report.save("report")
    shown = [repr(report), *(str(warning.message) for warning in recwarn)]
    assert not {"\x1b", "\x07"} & set("".join(shown))
