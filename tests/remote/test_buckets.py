"""Data, runs and models in S3, and in a store that cannot append."""

import json
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metalm
from datamodules.files import atomic_open, write_file
from datamodules.store.cache import local_folder
from metalm.cli.main import main
from tests import tiny
from tests.faults import runs
from tests.metalm.experiments import corpora
from tests.remote.test_reading import examples, lines

pytestmark = pytest.mark.slow


def logged_steps(url):
    filesystem, path = fsspec.core.url_to_fs(url)
    filesystem.invalidate_cache()
    Path("events").mkdir(exist_ok=True)
    for name in filesystem.glob(f"{path}/events.*"):
        Path("events", Path(name).name).write_bytes(filesystem.cat_file(name))
    return [point.step for point in EventAccumulator("events").Reload().Scalars("train/loss")]


class NoAppending(MemoryFileSystem):
    """As gcsfs, it starts the file anew."""

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode.replace("a", "w"), **options)


def test_a_store_that_cannot_append_has_every_point_by_each_checkpoint(tmp_path):
    fsspec.register_implementation("memory", NoAppending, clobber=True)
    try:
        root = f"memory://{tmp_path.name}"
        seen = []

        def look_and_crash(trainer):
            seen.extend(logged_steps(f"{root}/run"))
            raise runs.Crash

        with pytest.raises(runs.Crash):
            runs.fit(metalm.Checkpoints(4, monitor=None), runs.At(7, look_and_crash), default_root_dir=root)
        assert seen == [1, 2, 3, 4]
        runs.fit(default_root_dir=root)
        assert logged_steps(f"{root}/run") == list(range(1, runs.STEPS + 1))
    finally:
        fsspec.register_implementation("memory", MemoryFileSystem, clobber=True)


def test_a_run_in_s3_asks_a_few_times_for_a_checkpoint_and_never_for_a_step(s3):
    def requests(name, steps, every):
        s3.requests.clear()
        checkpoints = metalm.Checkpoints(every_n_steps=every, monitor=None)
        runs.fit(checkpoints, default_root_dir="s3://bucket", run_name=name, max_steps=steps)
        return [request for request in s3.requests if ".lock" not in request[1]]

    short, long, saving = requests("a", 2, None), requests("b", 24, None), requests("c", 24, 4)
    assert len(long) <= len(short) < 30
    assert len(saving) - len(long) <= 5 * 13
    assert logged_steps("s3://bucket/c") == list(range(1, 25))


def test_a_warm_start_lists_a_folder_once_and_stops_at_a_refusal(s3):
    s3.files.pipe({f"bucket/news/{number}.jsonl": lines(str(number)) for number in range(20)})
    s3.refusal = "403 Forbidden"
    with pytest.raises(metalm.MetalmError, match="status 403"):
        examples("s3://bucket/news")
    s3.refusal = None
    assert examples("s3://bucket/news") == 20
    s3.requests.clear()
    assert examples("s3://bucket/news") == 20
    assert len(s3.requests) <= 3, s3.requests
    s3.refusal = "403 Forbidden"
    with pytest.raises(metalm.MetalmError, match="status 403"):
        examples("s3://bucket/news")
    s3.refusal = None
    assert examples("s3://bucket/news/1*.jsonl") == 11


def test_every_command_reads_what_fit_wrote_to_s3(s3, gpt2, tmp_path, capsys):
    source = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.records(8))
    data = [f"--data.train={source}", f"--data.validation={source}", "--data.seq_len=64"]
    data += ["--data.metadata.keys=[source]", "--trainer.accelerator=cpu"]
    run = ["--trainer.default_root_dir=s3://bucket", "--trainer.max_steps=2", "--trainer.callbacks+=metalm.Export"]
    main(["fit", f"--model.name_or_path={gpt2}", *data, *run, "--trainer.run_name=run"])
    export, checkpoint = "s3://bucket/run/export", "s3://bucket/run/checkpoints/step-00000002.ckpt"
    s3.files.get(export, "local", recursive=True)

    def output(*arguments):
        capsys.readouterr()
        main(list(arguments))
        return capsys.readouterr().out

    main(["export", checkpoint, "s3://bucket/again"])
    for command in (["generate", "--max_new_tokens=4"], ["score", source]):
        models = ("local", export, checkpoint, "s3://bucket/again")
        assert len({output(command[0], model, *command[1:]) for model in models}) == 1
    main(["compare", export, *data, "--each_key=false", "--output=s3://bucket/report"])
    assert json.loads(s3.files.cat("bucket/report/report.json"))["conclusions"]
    config = "--config=s3://bucket/run/config.yaml"
    assert "val/loss" in output("validate", config, f"--ckpt_path={checkpoint}")
    for _ in range(2):
        main(["fit", f"--model.name_or_path={export}", *data, *run, "--trainer.run_name=next"])
    main(["annotate", source, "s3://bucket/annotated.jsonl"])
    assert not [name for name in s3.files.find("bucket") if "/." in name or "partial" in name]
    with pytest.raises(metalm.MetalmError, match="holds no model"):
        metalm.generate("s3://bucket/run")


def test_a_copy_of_an_export_follows_the_bucket(s3):
    for content in (b"1", b"2"):
        s3.files.pipe("bucket/export/config.json", content)
        assert Path(local_folder("s3://bucket/export"), "config.json").read_bytes() == content
    s3.requests.clear()
    local_folder("s3://bucket/export")
    assert len(s3.requests) == 1


def test_an_experiment_in_s3_is_found_again(s3, gpt2, tmp_path):
    s3.files.put(gpt2, "bucket/base", recursive=True)
    config = corpora.documents_file(tmp_path, "s3://bucket/base")
    settings = {"trainer.default_root_dir": "s3://bucket", "trainer.max_steps": 2}
    first = metalm.experiment(config, settings)
    s3.requests.clear()
    assert metalm.experiment(config, settings).data["conclusions"] == first.data["conclusions"]
    assert not [path for method, path in s3.requests if method == "PUT" and "/seed-" in path]


@pytest.mark.parametrize("prefix", ["team/runs/", "team/runs/run/"])
def test_a_run_needs_credentials_for_its_own_prefix_alone_and_copies_nothing(s3, prefix):
    s3.prefix = prefix
    s3.requests.clear()
    settings = {"default_root_dir": "s3://bucket/team/runs", "max_steps": 4}
    with pytest.raises(runs.Crash):
        runs.fit(metalm.Checkpoints(2), runs.At(4, runs.crash), **settings)
    resumed = runs.fit(metalm.Export(), seed=1, **settings)
    runs.assert_same_weights(resumed, runs.fit(max_steps=4))
    assert s3.files.exists("bucket/team/runs/run/export/model.safetensors")
    assert ("PUT", "/bucket?") not in s3.requests and s3.copies == 0


def test_an_experiment_needs_credentials_for_its_own_prefix_alone(s3, gpt2, tmp_path):
    s3.prefix = "team/runs/"
    s3.requests.clear()
    settings = {"trainer.default_root_dir": "s3://bucket/team/runs", "trainer.max_steps": 2}
    metalm.experiment(corpora.documents_file(tmp_path, gpt2), settings)
    assert s3.files.exists("bucket/team/runs/experiment/report.html")
    assert ("PUT", "/bucket?") not in s3.requests and s3.copies == 0


def test_a_failed_upload_leaves_the_earlier_file(s3):
    write_file("s3://bucket/tides", b"high water")
    with pytest.raises(KeyboardInterrupt), atomic_open("s3://bucket/tides") as file:
        file.write(b"low")
        raise KeyboardInterrupt
    assert s3.files.cat("bucket/tides") == b"high water"
    assert not s3.files.list_multipart_uploads("bucket")
