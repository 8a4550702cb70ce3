import shutil
from pathlib import Path

import pytest


def _copy(version, folder):
    shutil.copytree(Path(__file__).parent / version, folder, dirs_exist_ok=True)


@pytest.fixture
def v1(tmp_path):
    """The working folder holds a copy of what commit 7f53269 wrote."""
    _copy("v1", tmp_path)


@pytest.fixture
def v2(tmp_path):
    """The working folder holds a copy of what commit aef5631 wrote."""
    _copy("v2", tmp_path)
