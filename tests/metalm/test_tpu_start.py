"""What happens before a TPU's runtime starts, against a stand-in for torch_xla that asks no server."""

import os
import sys
from unittest import mock

import pytest
import torch

from datamodules.errors import MetalmError
from metalm.accelerators import runtimes as runtime
from metalm.accelerators import xla as accelerator


@pytest.fixture
def torch_xla(monkeypatch):
    fake = mock.Mock()
    fake.runtime.device_type.return_value = "TPU"
    fake.runtime.addressable_runtime_device_count.return_value = 4
    fake.runtime.process_count.return_value = 1
    fake._internal.tpu.num_tpu_workers.return_value = 1
    monkeypatch.setitem(sys.modules, "torch_xla", fake)
    monkeypatch.setitem(sys.modules, "torch_xla._internal", fake._internal)
    monkeypatch.setattr(runtime, "require_torch_xla", lambda: None)
    monkeypatch.setattr(os, "environ", {"METALM_CACHE": "/cache"})
    return fake


def test_a_slice_of_several_hosts_is_refused_before_the_runtime_can_wait_for_them(torch_xla):
    torch_xla._internal.tpu.num_tpu_workers.return_value = 4
    with pytest.raises(MetalmError, match="several hosts"):
        runtime.count_devices()
    torch_xla.runtime.addressable_runtime_device_count.assert_not_called()
    os.environ["TPU_PROCESS_BOUNDS"] = "1,1,1"
    assert runtime.count_devices() == 4


def test_a_host_that_does_not_describe_its_slice_still_starts(torch_xla):
    torch_xla._internal.tpu.num_tpu_workers.side_effect = OSError
    assert runtime.count_devices() == 4


@pytest.mark.parametrize(
    ("backend", "given", "expected"), [("TPU", None, "/cache/xla"), ("TPU", "/own", "/own"), ("CPU", None, None)]
)
def test_a_tpu_keeps_what_it_compiles(torch_xla, backend, given, expected):
    torch_xla.runtime.device_type.return_value = backend
    os.environ.update({"XLA_PERSISTENT_CACHE_PATH": given} if given else {})
    runtime.count_devices()
    assert os.environ.get("XLA_PERSISTENT_CACHE_PATH") == expected


def test_the_refusal_of_a_missing_tpu_names_the_versions(monkeypatch):
    monkeypatch.setattr(runtime, "count_tpu_chips", lambda: 0)
    with pytest.raises(MetalmError, match="no TPU") as error:
        accelerator._require_tpu()
    assert all(name in str(error.value) for name in (f"torch {torch.__version__[:4]}", "torch_xla", "libtpu"))
