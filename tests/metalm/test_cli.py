import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

import metalm
from metalm.cli.main import main
from metalm.experiments.config import ExperimentConfig
from metalm.recipes import recipe_names
from metalm.run_config import load_config
from tests import tiny
from tests.batches import tagged_records

ROOT = Path(__file__).parents[2]


@pytest.fixture
def options(gpt2, tmp_path):
    source = tiny.write_jsonl(tmp_path / "train.jsonl", [r | {"timestamp": "2020-01-02"} for r in tagged_records(30)])
    return ["--config", "causal_lm", "--model.name_or_path", gpt2, "--data.train", source, "--data.seq_len", "128"]


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    result = python("import sys; from metalm.cli.main import main; main(['--help']); print(sorted(sys.modules))")
    assert "usage: metalm" in result.stdout
    assert "'torch'" not in result.stdout
    assert "'numpy'" not in result.stdout


def test_a_users_own_callbacks_file_is_named():
    Path("callbacks.py").write_text("")
    assert f"{Path('callbacks.py').resolve()} hides the `callbacks` package" in python("import metalm").stderr


def test_every_public_name_exists():
    assert all(getattr(metalm, name).__name__ == name for name in metalm.__all__)


@pytest.mark.filterwarnings("error")
def test_fit_logs_checkpoints_and_exports_without_a_warning(options, tmp_path, capsys):
    main(["fit", *options, "--trainer.max_epochs=1", "--data.batch_size=2", "--trainer.log_every_n_steps=2"])
    run = tmp_path / "runs/version_0"
    tags = EventAccumulator(str(run)).Reload().Tags()
    train = {f"train/{name}" for name in ("loss", "perplexity", "bits_per_byte", "learning_rate", "grad_norm")}
    speed = {f"throughput/{n}" for n in ("useful_tokens_per_s", "padding_share", "data_wait_share", "peak_memory_gb")}
    assert train | speed | {"val/loss", "val/perplexity", "val/bits_per_byte", "val/tokens"} <= set(tags["scalars"])
    assert {"config/text_summary", "sample_batch/text_summary"} <= set(tags["tensors"])
    last = EventAccumulator(str(run)).Reload().Scalars("val/bits_per_byte")[-1].value
    assert f"bits_per_byte={last:.4g}" in capsys.readouterr().out.partition("Last validation: ")[2]

    checkpoint = str(max(run.glob("checkpoints/*.ckpt")))
    main(["export", checkpoint, "again"])
    exported, again = (
        AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (run / "export", "again")
    )
    torch.testing.assert_close(exported, again)
    capsys.readouterr()
    main(["test", "--config", str(run / "config.yaml"), "--data.test", options[5], "--ckpt_path", checkpoint])
    assert "test/perplexity" in capsys.readouterr().out


def test_print_config_applies_overrides_and_names_public_classes(options, capsys):
    Path("more.yaml").write_text("model: {learning_rate: 5e-5}")
    with pytest.raises(SystemExit):
        main(["fit", *options, "--config=more.yaml", "--data.metadata.condition=noise", "--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["model"]["class_path"] == "metalm.CausalLM"
    assert printed["model"]["init_args"]["learning_rate"] == 0.00005
    assert printed["data"]["init_args"]["metadata"]["keys"] == ["url", "title", "timestamp"]
    assert printed["data"]["init_args"]["metadata"]["condition"] == "noise"


def test_inspect_gives_each_kind_of_token_a_colour(options, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    main(["inspect", *options, "--data.metadata.keys=[url,html]", "--data.rows=max_length"])
    output = capsys.readouterr().out
    assert all(line in output for line in ("documents", "chunks", "coverage of html", "share of padding"))
    assert all(start in output for start in ("\x1b[1;36murl:", "\x1b[1;35m<", "\x1b[32m", "\x1b[90m["))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--model.learning_rte=1"], "Did you mean 'learning_rate'"),
        (["--trainer.max_step=1"], "Did you mean 'max_steps'"),
        (["--config=typo.yaml"], "Did you mean 'probability'"),
        (["--config=mecco"], "Did you mean 'meco'"),
        (["--data.metadata.probability=2"], "from 0 to 1"),
        (["--data.seq_len=many"], "seq_len"),
        (["--data.seq_len=512"], "128 positions"),
        (["--data.train=./missing.jsonl"], "missing.jsonl"),
        (["--data.train=null"], "Set data.train"),
        (["--data.metadata.keys=[author]"], "The keys found are"),
        (["--trainer.val_check_interval=1.5"], "val_check_interval"),
        (["--ckpt_path=missing.ckpt"], "missing.ckpt"),
    ],
)
def test_a_mistake_gets_a_short_message_and_no_traceback(options, mistake, message, capsys):
    Path("typo.yaml").write_text("data: {metadata: {probabilty: 0.5}}")
    with pytest.raises(SystemExit) as stop:
        main(["fit", *options, *mistake])
    error = capsys.readouterr().err.rpartition("metalm: ")[2]
    assert stop.value.code == 2
    assert message in error
    assert len(error.splitlines()) < 9


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_parses(name):
    if "arms" in yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text()):
        config = ExperimentConfig.parse(["--config", name])
        assert len([config.run_config(arm) for arm in config.arms.values()]) > 1
    else:
        assert load_config(name).model.class_path


@pytest.mark.parametrize(
    ("name", "shown"),
    [("meco", "URL: example.org\n\n"), ("appended", " ||| url: https://example.org/"), ("bigscience", "<HTML>")],
)
def test_a_published_recipe_trains_in_its_format(name, shown, gpt2, tmp_path):
    paragraph = {"key": "entity_paragraph", "type": "local", "char_start_idx": 0, "char_end_idx": 1, "value": "Oban"}
    more = {"timestamp": "2020", "website_description": "d", "datasource": "s", "length": 3}
    records = [r | more | {"metadata": [*r["metadata"], paragraph]} for r in tagged_records(30)]
    source = tiny.write_jsonl(tmp_path / "train.jsonl", records)
    small = [f"--model.name_or_path={gpt2}", "--data.seq_len=128", "--data.batch_size=16", "--trainer.max_steps=6"]
    main(["fit", "--config", name, "--data.train", source, *small])
    (event,) = EventAccumulator("runs/version_0").Reload().Tensors("sample_batch/text_summary")
    assert shown in event.tensor_proto.string_val[0].decode().replace("\n    ", "\n")


def test_the_demo_needs_no_data_and_ends_with_the_comparison(gpt2, capsys):
    main(["demo", "--model", gpt2, "--steps", "5"])
    output = capsys.readouterr().out
    before, after = (float(part.split()[0]) for part in output.partition("perplexity: ")[2].split(",")[:2])
    assert after < before
    assert output.index("--logdir runs/version_0") < output.index("shuffled")


@pytest.mark.parametrize("steps", ["1", "2"], ids=["finished", "longer"])
def test_a_named_run_refuses_another_seed(options, capsys, steps):
    command = ["fit", *options, "--trainer.run_name", "seeds", "--trainer.max_steps"]
    main([*command, "1", "--seed_everything", "3"])
    with pytest.raises(SystemExit) as refusal:
        main([*command, steps, "--seed_everything", "4"])
    assert "Cannot resume: seed_everything was 3 and is 4" in f"{refusal.value}{capsys.readouterr().err}"
    main([*command, steps, "--seed_everything", "3"])
    assert Path(f"runs/seeds/checkpoints/step-0000000{steps}.ckpt").exists()
