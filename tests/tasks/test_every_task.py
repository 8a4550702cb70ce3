"""What masked LM, text to text and classification owe alike."""

import json

import pytest
import torch
import transformers

import metalm
from metalm.cli.main import main
from metalm.predictions import predict
from metalm.run_config import load_config
from tests import tiny, tiny_tasks
from tests.training import Gradients, trainer


@pytest.fixture(scope="module", params=list(tiny_tasks.TASKS))
def task(request):
    return request.param


@pytest.fixture(scope="module")
def arguments(tmp_path_factory, task):
    return tiny_tasks.arguments(tmp_path_factory.mktemp(task), task)


def build(arguments, model=None, **data):
    return tiny_tasks.build(arguments["task"], arguments["model"] | (model or {}), arguments["data"] | data)


def test_accumulation_gives_the_gradient_of_one_large_batch_and_every_weight_has_one(arguments):
    steps = []
    for batch_size, accumulation in ((4, 1), (1, 4)):
        gradients = Gradients()
        model, data = build(arguments, batch_size=batch_size)
        runner = trainer(max_steps=1, accumulate_grad_batches=accumulation, callbacks=[gradients], limit_val_batches=0)
        runner.fit(model, data)
        steps.append(gradients.steps[0])
    torch.testing.assert_close(*steps, atol=1e-5, rtol=1e-4)
    assert steps[0].keys() == dict(model.model.named_parameters()).keys()


@pytest.mark.parametrize("lora", [None, metalm.Lora(rank=2)])
def test_a_checkpoint_and_an_export_give_the_trained_models_results(task, arguments, lora):
    model, data = build(arguments, {"lora": lora}, metadata=metalm.MetadataConfig(keys=["source"], probability=0.5))
    runner = trainer(max_steps=2, limit_val_batches=0)
    runner.fit(model, data)
    runner.save_checkpoint("last.ckpt")
    model.export("export")
    expected = trainer().validate(model, data, verbose=False)[0]
    for again in (type(model).load_from_checkpoint("last.ckpt"), type(model)("export")):
        assert trainer().validate(again, data, verbose=False)[0] == pytest.approx(expected, rel=1e-4)

    plain = getattr(transformers, f"AutoModelFor{tiny_tasks.TASKS[task][2]}").from_pretrained("export")
    inputs = dict(transformers.AutoTokenizer.from_pretrained("export")("the ferry left", return_tensors="pt"))
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if task == "text_to_text" else {}
    torch.testing.assert_close(plain(**inputs).logits, model.model.eval()(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_a_resumed_run_ends_with_the_same_weights(arguments):
    from lightning.pytorch.callbacks import ModelCheckpoint

    (whole, data), settings = build(arguments, batch_size=1), {"max_steps": 4, "limit_val_batches": 0}
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer(callbacks=[saver], enable_checkpointing=True, **settings).fit(whole, data)
    resumed, data = build(arguments, batch_size=1)
    trainer(**settings).fit(resumed, data, ckpt_path="step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_it_trains_in_bf16_with_activation_checkpointing(arguments):
    runner = trainer(max_steps=1, precision="bf16-mixed", limit_val_batches=1)
    runner.fit(*build(arguments, {"activation_checkpointing": True}))
    assert runner.callback_metrics["train/loss"].isfinite()


def test_the_recipe_is_inspected_fitted_and_predicted_from(tmp_path, capsys, task, arguments):
    options = ["--config", task, f"--model.name_or_path={arguments['model']['name_or_path']}"]
    options += [f"--data.{name}={value}" for name, value in arguments["data"].items()]
    options += ["--data.metadata.keys=[source]", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
    main(["inspect", *options])
    assert "coverage of source" in capsys.readouterr().out
    main(["fit", *options, "--trainer.max_steps=2", "--trainer.run_name=run"])

    rows = [row | {"text": row["text"] + " <mask>"} for row in tiny_tasks.examples(5)]
    lines = [json.dumps(row) for row in rows]
    (tmp_path / "inputs.jsonl").write_text("\n".join([*lines[:2], '{"text": ', *lines[2:]]))
    [checkpoint] = sorted(tmp_path.glob("runs/run/**/*.ckpt"))[-1:]
    main(["predict", *options, "--data.test=inputs.jsonl", "--data.on_bad_record=skip", f"--ckpt_path={checkpoint}"])
    outputs = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    assert outputs.pop(2) == {"skipped": True}

    metadata = metalm.MetadataConfig(keys=["source"])
    settings = {"test": tiny.write_jsonl(tmp_path / "reversed.jsonl", rows[::-1]), "rows": "longest", "batch_size": 1}
    exported = build(arguments, {"name_or_path": "runs/run/export"}, metadata=metadata, **settings)
    tiny_tasks.assert_same_outputs(outputs, predict(*exported, trainer())[::-1])


def test_prediction_has_the_metadata_of_training(arguments):
    metadata = metalm.MetadataConfig(keys=["source"])
    model, data = build(arguments, metadata=metadata)
    trainer(max_steps=1, limit_val_batches=0).fit(model, data)
    unset = build(arguments)[1]
    tiny_tasks.assert_same_outputs(predict(model, unset, trainer()), predict(model, data, trainer()))
    assert unset.metadata == metadata


@pytest.mark.parametrize("source", ["inputs/a.jsonl", "inputs", "inputs/*.jsonl", "[inputs/a.jsonl]"])
def test_predictions_never_replace_an_input(tmp_path, capsys, source):
    (tmp_path / "inputs").mkdir()
    path = tiny.write_jsonl(tmp_path / "inputs/a.jsonl", tiny_tasks.examples(2))
    with pytest.raises(SystemExit):
        main(["predict", "--config", "classification", f"--data.test={source}", f"--output={path}"])
    assert "would write over the inputs" in capsys.readouterr().err


def test_predict_points_a_causal_model_to_generate(capsys):
    with pytest.raises(SystemExit):
        main(["predict", "--config", "causal_lm"])
    assert "metalm generate" in capsys.readouterr().err


def test_the_published_recipe_takes_792_steps():
    config = load_config("sst2_mlu")
    step = config.data.init_args.batch_size * config.trainer.devices
    assert (config.data.init_args.rows, -(-67_349 // step) * config.trainer.max_epochs) == ("max_length", 792)
