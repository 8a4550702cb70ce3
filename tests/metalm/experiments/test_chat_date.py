import datetime
import json
from pathlib import Path

import pytest
import transformers

from metalm import experiment
from tests import tiny, tiny_chat

pytestmark = pytest.mark.usefixtures("unsaved_reports")


def test_a_seed_that_is_added_on_a_later_day_gets_the_first_days_date(monkeypatch):
    model = tiny_chat.save_model("model", "{{ strftime_now('%d %B %Y') }}" + tiny_chat.TEMPLATES["chatml"][0])
    chats = tiny.write_jsonl(Path("chats.jsonl"), tiny_chat.conversations(24))
    data = {"train": chats, "seq_len": 192, "metadata": {"keys": ["source"]}}
    config = {
        "model": {"name_or_path": model},
        "data": {"class_path": "metalm.ChatDataModule", "init_args": data},
        "trainer": {"max_steps": 2, "accelerator": "cpu", "logger": False, "enable_progress_bar": False},
        "arms": ["absent", "real"],
    }
    Path("study.yaml").write_text(json.dumps(config))
    for day, seeds in ((1, [0]), (2, [0, 1])):

        class Clock(datetime.datetime):
            now = classmethod(lambda cls, day=day: cls(2031, 5, day))

        monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", Clock)
        experiment("study.yaml", {"seeds": seeds})
    results = [json.loads(path.read_text()) for path in Path("runs").glob("*/*/seed-*/result.json")]
    assert [result["kept"]["date"] for result in results] == ["2031-05-01"] * 4
    # The folder lists each scored record's fields, for `--by`, and none of its turns.
    listing = Path("runs/experiment/results.json").read_text()
    assert '"url": "https://example.org/' in listing and '"messages"' not in listing
