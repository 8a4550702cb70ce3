import os

# Without these, torch_xla asks a cloud metadata server for the TPU type. Hardware runs keep their own backend.
os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v4-8")
# Tiny models gain nothing from threads, and the suite runs in parallel.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

import pytest
import torch
from hypothesis import HealthCheck, settings

from datamodules import pipeline
from datamodules.batching import streams
from tests import tiny

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    """Only `-m hardware` sees the machine's accelerators. Every other test expects `auto` to mean the CPU."""
    if "hardware" not in config.option.markexpr.replace("not hardware", ""):
        os.environ.update(CUDA_VISIBLE_DEVICES="", MLU_VISIBLE_DEVICES="")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["METALM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """A folder with a tiny GPT-2 without dropout, and its tokenizer."""
    return tiny.save_causal_lm(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture
def large_source(monkeypatch):
    """Any source is planned as a large one is, a window at a time."""
    monkeypatch.setattr(pipeline, "MOST_PLANNED_WHOLE", 0)
    monkeypatch.setattr(streams, "WINDOW", 64)


@pytest.fixture(params=["whole epoch", "windows"])
def both_planners(request, monkeypatch):
    if request.param == "windows":
        request.getfixturevalue("large_source")
        monkeypatch.setattr(streams, "WINDOW", 8)


@pytest.fixture(autouse=True)
def _seed_torch():
    """New heads, adapters and dropout are then the same whichever tests ran before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_the_global_seed():
    """`seed_everything` leaves it in the environment, and the ranks of a later test would reseed themselves from it."""
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)
