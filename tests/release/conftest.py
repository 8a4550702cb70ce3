import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _work_in_a_copy_of_the_fixtures(_work_in_a_scratch_folder, tmp_path):
    shutil.copytree(Path(__file__).parent / "v1", tmp_path, dirs_exist_ok=True)
