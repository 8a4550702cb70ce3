import pytest

from metalm.experiments.findings import Findings
from tests.metalm.experiments.watching import Watch


@pytest.fixture
def watch(monkeypatch):
    """The class path of a callback that records each run in `Watch.runs`."""
    monkeypatch.setattr(Watch, "runs", [])
    return f"{Watch.__module__}.Watch"


@pytest.fixture
def unsaved_reports(monkeypatch):
    """Drawing the figures takes longer than a tiny experiment's runs."""
    monkeypatch.setattr(Findings, "save", lambda report, folder: None)
