"""`metalm doctor`: the installation report, the estimate, and the advice. benchmarks/ compares it with real peaks."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

import metalm
from datamodules.errors import MetalmError
from lightning_modules.models.cpu_kernels import fuse_llama_layers
from metalm.cli.doctor import doctor
from metalm.cli.main import main
from metalm.doctor import environment
from metalm.doctor.advice import Machine, flags, is_out_of_memory, out_of_memory_advice, runs_per_device, smaller_run
from metalm.doctor.environment import Device, find_problems, xla_mismatch
from metalm.doctor.memory import _RUNTIME_ON_CPU, estimate_memory
from metalm.doctor.skeleton import skeleton_of
from metalm.doctor.workload import Workload, from_config
from metalm.run_config import load_config
from tests import tiny

GIB = 2**30
T5_3B = {"d_model": 1024, "d_ff": 16384, "d_kv": 128, "num_heads": 32, "num_layers": 24}
T5_11B = T5_3B | {"d_ff": 65536, "num_heads": 128}
BERT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


class Subclass(metalm.CausalLM):
    pass


def workload(model_type="gpt2", shape=None, **settings):
    config = AutoConfig.for_model(model_type, **(shape or tiny.CONFIGS[model_type]) | {"vocab_size": 300})
    return Workload(model_config=config, **{"seq_len": 64, "device_type": "cpu"} | settings)


def t5(shape):
    return Workload(model_config=AutoConfig.for_model("t5", **shape), auto_class="AutoModelForSeq2SeqLM")


def write_config(path, model, data=None, trainer=None):
    sections = {"model": {"init_args": model}, "data": {"init_args": data or {}}, "trainer": trainer or {}}
    path.write_text(json.dumps(sections))
    return str(path)


def test_it_lists_versions_and_devices(capsys):
    doctor()
    report = capsys.readouterr().out
    assert re.search(rf"torch +{re.escape(torch.__version__.split('+')[0])}", report)
    assert re.search(r"CPU +\d+ cores, [\d.]+ GB", report)


def test_it_explains_a_torch_xla_for_another_torch(capsys, monkeypatch):
    monkeypatch.setattr(environment, "installed_versions", lambda: {"torch": "2.13.0+cpu", "torch_xla": "2.9.0"})
    doctor()
    report = capsys.readouterr().out
    assert "compiled against torch 2.9, but torch is 2.13.0" in report and "'torch==2.9.*'" in report
    assert "No problems" not in report
    assert xla_mismatch({"torch": "2.9.1+cu128", "torch_xla": "2.9.0"}) is None


def test_it_says_what_a_device_is_missing(monkeypatch):
    tpu = [Device("xla", "TPU chip", None)]
    monkeypatch.setattr(environment.shutil, "which", lambda name: None)
    assert "no torch_xla" in find_problems({}, tpu)[0]
    assert "libtpu" in find_problems({"torch_xla": "2.9.0"}, tpu)[0]
    monkeypatch.setattr(environment.shutil, "which", lambda name: name == "nvidia-smi")
    assert "NVIDIA driver" in find_problems({}, [])[0]


def test_weights_gradients_and_moments_are_counted_by_hand():
    # Embeddings, which the head shares; two blocks of 12 d^2 + 13 d; the last norm.
    weights = 4 * ((300 + 128) * 32 + 2 * (12 * 32**2 + 13 * 32) + 2 * 32)
    plain = workload()

    def state(**changes):
        estimate = estimate_memory(replace(plain, **changes))
        return estimate.weights, estimate.gradients, estimate.optimizer

    assert state() == state(devices=4) == (weights, weights, 2 * weights)
    assert state(devices=4, sharded=True) == (weights / 4, weights / 4, weights / 2)
    assert state(precision="bf16-true") == (weights / 2, weights / 2, weights)
    assert state(optimizer="adafactor")[2] < weights / 10
    # Rank 2 on the four matrices of each block: 32 x 96, 32 x 32, 32 x 128 and 128 x 32.
    adapters = 4 * 2 * 2 * (128 + 64 + 160 + 160)
    assert state(lora=metalm.Lora(rank=2)) == (weights + adapters, adapters, 2 * adapters)


@pytest.mark.parametrize(
    ("model_type", "shape", "auto_class"),
    [
        ("llama", None, "AutoModelForCausalLM"),
        ("roberta", BERT, "AutoModelForMaskedLM"),
        ("bert", BERT, "AutoModelForSequenceClassification"),
        ("t5", {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 2}, "AutoModelForSeq2SeqLM"),
    ],
)
def test_activations_are_what_a_real_forward_pass_allocates_and_keeps(model_type, shape, auto_class):
    import transformers

    run = workload(model_type, shape, auto_class=auto_class, batch_size=7)
    estimate = estimate_memory(run).activations
    model, ids = getattr(transformers, auto_class).from_config(run.model_config).train(), torch.ones(7, 64).long()
    fuse_llama_layers(model)
    targets = {"decoder_input_ids": ids} if model_type == "t5" else {}
    with torch.profiler.profile(profile_memory=True) as profile:
        # The graph is kept, and the output is not.
        mask = torch.zeros(7, 1, 1 if targets else 64, 64)
        total = model.base_model(input_ids=ids, attention_mask=mask, use_cache=False, **targets)[0].sum()
        del mask
    kept = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    assert total.requires_grad and estimate == pytest.approx(kept, rel=0.1)


def test_checkpointing_keeps_one_block_and_a_gpu_keeps_no_square_of_scores():
    deep = workload(shape={"n_embd": 32, "n_head": 8, "n_layer": 8}, seq_len=512, batch_size=2)
    squares = 8 * 2 * 8 * 512**2 * 4
    whole = estimate_memory(deep).activations
    assert whole > squares > 5 * estimate_memory(replace(deep, device_type="cuda")).activations
    assert estimate_memory(replace(deep, activation_checkpointing=True)).activations == pytest.approx(
        whole / 8, rel=0.1
    )


def test_a_model_that_needs_data_to_run_gets_a_guess_and_says_so(tmp_path, capsys, monkeypatch):
    # Whether the real routing needs data depends on the versions.
    block = "transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock"
    monkeypatch.setattr(f"{block}.forward", lambda _, hidden: hidden * len(hidden.nonzero()))
    experts = tiny.CONFIGS["llama"] | {"model_type": "mixtral", "vocab_size": 300}
    doctor(write_config(tmp_path / "run.yaml", {"config": experts}, {"seq_len": 64}, {"accelerator": "cpu"}))
    assert "rough guess" in capsys.readouterr().out


def test_flan_t5s_own_head_is_counted():
    shape = {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 100}
    tied, untied = (skeleton_of(t5(shape | {"tie_word_embeddings": tie})).weights for tie in (True, False))
    assert sum(map(torch.numel, untied)) - sum(map(torch.numel, tied)) == 800


@pytest.mark.slow
def test_t5_3b_fits_a_16_gb_device_with_adapters():
    run = t5(T5_3B)
    assert sum(weight.numel() for weight in skeleton_of(run).weights) == pytest.approx(2.85e9, rel=0.01)
    assert "--model.lora.rank=8" in flags(run, smaller_run(run, Machine(16 * GIB)))


def test_quantised_weights_are_counted_as_a_loaded_model_has_them(gpt2):
    pytest.importorskip("bitsandbytes")
    for dtype in ("int8", "nf4"):
        loaded = metalm.CausalLM(gpt2, weights_dtype=dtype).model
        run = Workload(model_config=loaded.config, weights_dtype=dtype, predicts=True, seq_len=64)
        assert estimate_memory(run).weights == sum(weight.nbytes for weight in loaded.parameters())


def test_prediction_needs_what_a_real_pass_holds_at_once():
    import transformers

    run = workload("llama", predicts=True, batch_size=7)
    model = transformers.AutoModel.from_config(run.model_config).eval()
    with torch.profiler.profile(profile_memory=True) as profile, torch.no_grad():
        model(input_ids=torch.ones(7, 64).long(), attention_mask=torch.zeros(7, 1, 64, 64), use_cache=True)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    estimate = estimate_memory(run)
    assert estimate.activations == pytest.approx(peak, rel=0.25)
    assert estimate.gradients == estimate.optimizer == 0


@pytest.mark.slow
def test_t5_11b_predicts_in_a_free_colab_in_4_bits():
    # In 8 bits its 11.3B weights would fill the host when Lightning brings them back.
    run = replace(t5(T5_11B), predicts=True, target_len=64)
    colab = Machine(15 * GIB, host_memory=12 * GIB, has_bf16=False)
    assert "--model.weights_dtype=nf4" in flags(run, smaller_run(run, colab))


def test_it_says_which_of_device_host_and_disk_is_too_small(tmp_path, capsys):
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 2, "num_attention_heads": 32}
    AutoConfig.for_model("llama", **shape).save_pretrained(tmp_path / "model")
    path = write_config(tmp_path / "run.yaml", {"name_or_path": "model"}, trainer={"accelerator": "gpu", "devices": 1})
    sizes = ["--device_memory_gb=80", "--host_memory_gb=4", "--disk_gb=1", "--bf16=false"]
    main(["doctor", "--config", path, *sizes, "--model.lora.rank", "8", "--trainer.precision=bf16-mixed"])
    report = capsys.readouterr().out
    assert "not fit in the host's 4.0 GB" in report
    assert "not fit in 80.0 GB" not in report
    assert "has no bfloat16" in report
    assert "GB of disk, and there are 1.0" in report
    assert "--model.save_frozen_weights=false" in report
    main(
        ["doctor", "--config", path, *sizes, "--predict=true", "--model.weights_dtype=nf4", "--model.allow_pickle=true"]
    )
    assert "Pickled weights are read whole" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model_type", "options", "advised"),
    [
        ("gpt2", [], "--trainer.precision=bf16-mixed --model.compile=true"),
        ("gpt2", ["--bf16=false"], "--trainer.precision=16-mixed --model.compile=true"),
        ("t5", ["--bf16=false"], ""),
        ("t5", [], "--trainer.precision=bf16-mixed"),
        ("gpt2", ["--model.compile=true", "--trainer.precision=bf16-mixed"], ""),
        ("gpt2", ["--trainer.accelerator=cpu"], ""),
    ],
)
def test_a_gpu_is_advised_half_precision_and_compilation(tmp_path, capsys, model_type, options, advised):
    recipe = "text_to_text" if model_type == "t5" else "causal_lm"
    shape = {"d_model": 32, "num_layers": 1} if model_type == "t5" else {"n_layer": 1}
    AutoConfig.for_model(model_type, **shape).save_pretrained(tmp_path)
    settings = [f"--model.name_or_path={tmp_path}", "--trainer.accelerator=gpu", "--device_memory_gb=80"]
    bf16 = [] if "--bf16=false" in options else ["--bf16=true"]
    main(["doctor", "--config", recipe, *settings, *bf16, *options])
    assert capsys.readouterr().out.partition("For speed on a GPU, add ")[2].strip() == advised


def test_more_devices_are_spread_over_nodes():
    run = t5(T5_11B)
    wide = replace(run, devices=32, sharded=True)
    assert flags(run, wide) == "--trainer.strategy=fsdp --trainer.devices=8 --trainer.num_nodes=4"


def test_the_mildest_change_is_named_first():
    run = workload(batch_size=6, accumulate_grad_batches=2)
    room_for_four_rows = estimate_memory(replace(run, batch_size=4)).total / 0.9
    advised = flags(run, smaller_run(run, Machine(room_for_four_rows)))
    assert advised == "--data.batch_size=3 --trainer.accumulate_grad_batches=4"


def test_the_advised_flags_parse_and_fit_without_any_weights_on_disk(tmp_path, capsys):
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 6, "num_attention_heads": 32}
    AutoConfig.for_model("llama", **shape).save_pretrained(tmp_path / "model")
    path = write_config(tmp_path / "run.yaml", {"name_or_path": "model"}, trainer={"accelerator": "gpu", "devices": 1})
    doctor(path, device_memory_gb=16)
    report = capsys.readouterr().out
    assert "will not fit in 16.0 GB" in report
    here, on_more = (line.split() for line in report.splitlines() if line.startswith("  --"))
    assert "--trainer.strategy=fsdp" in on_more
    for advised in (here, on_more):
        assert estimate_memory(from_config(load_config(path, advised).as_dict(), {})).total < 0.9 * 16 * GIB


def test_runs_side_by_side_share_nine_tenths_of_a_device(tmp_path, gpt2):
    # So small a model needs little beside the half gigabyte that each process is allowed for the GPU's context.
    path = write_config(tmp_path / "run.yaml", {"name_or_path": gpt2}, {"seq_len": 64}, {"accelerator": "gpu"})
    assert [runs_per_device(load_config(path).as_dict(), size * GIB) for size in (0.5, 1, 4)] == [0, 1, 7]


def test_a_subclass_is_estimated_with_its_own_settings(gpt2):
    config = {"model": {"class_path": f"{__name__}.Subclass", "init_args": {"name_or_path": gpt2, "loss": "full"}}}
    run = from_config(config | {"data": {"init_args": {"seq_len": 64}}}, {})
    assert (run.auto_class, run.loss, run.seq_len) == ("AutoModelForCausalLM", "full", 64)


def test_a_new_model_trains_all_its_weights_under_lora_and_is_not_advised_it(tmp_path, gpt2):
    model = {"name_or_path": gpt2, "pretrained": False, "lora": {"rank": 2}}
    run = from_config(load_config(write_config(tmp_path / "run.yaml", model, {"seq_len": 64})).as_dict(), {})
    assert estimate_memory(run).gradients == estimate_memory(run).weights
    assert smaller_run(replace(t5(T5_3B | {"num_layers": 4}), is_new=True), Machine(3.5 * GIB)) is None


def test_a_large_gpu_computes_more_logits_at_once():
    run = workload(shape={"n_embd": 8, "n_head": 1, "n_layer": 1}, device_type="cuda", predicts=True, batch_size=2**16)
    small, large = (estimate_memory(replace(run, device_memory=size * GIB)).workspace for size in (16, 64))
    assert (small, large) == (4 * 2**27, 4 * 2**29)


def test_a_new_model_takes_the_size_of_its_tokenizer(tmp_path, gpt2):
    path = write_config(tmp_path / "run.yaml", {"config": {"model_type": "gpt2"}}, {"tokenizer": gpt2})
    assert from_config(load_config(path).as_dict(), {}).model_config.vocab_size == len(tiny.tokenizer())


@pytest.mark.parametrize("arguments", [{"device_memory_gb": 16}, {"config": "causal_lm", "device_memory_gb": 0}])
def test_a_device_size_without_a_use_is_refused(arguments):
    with pytest.raises(MetalmError, match="device_memory_gb"):
        doctor(**arguments)


def test_each_backends_way_of_running_out_of_memory_is_known():
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(on_cpu.value)
    assert is_out_of_memory(torch.OutOfMemoryError("CUDA")) and is_out_of_memory(MemoryError())
    assert is_out_of_memory(ValueError("XLA:TPU compile permanent error. RESOURCE_EXHAUSTED: hbm"))
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
    assert not is_out_of_memory(MetalmError("The record 'out of memory' has no text."))


def test_running_out_of_memory_gives_the_doctors_advice(gpt2, monkeypatch):
    class Greedy(metalm.CausalLM):
        def forward(self, batch):
            torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(environment, "host_memory", lambda: _RUNTIME_ON_CPU + 0.4 * GIB)
    data = metalm.MetadataDataModule(tiny.records(), seq_len=128, batch_size=4096)
    with pytest.raises(MetalmError, match=r"(?s)cpu ran out of memory.*activations.*--data\.batch_size=\d+"):
        metalm.Trainer(accelerator="cpu", logger=False, max_steps=1).fit(Greedy(gpt2), data)


def test_a_module_that_cannot_be_estimated_still_gets_advice():
    advice = out_of_memory_advice(metalm.Trainer(accelerator="cpu", logger=False), torch.nn.Linear(1, 1))
    assert "Lower data.batch_size" in advice
