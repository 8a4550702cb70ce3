"""Sources on a web server and on the Hub."""

import io
import json
import random

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamodules.errors import MetalmError
from datamodules.read import web
from datamodules.read.options import ReadOptions
from datamodules.read.shards import list_shards
from tests.datamodules.read.reading import texts
from tests.datamodules.read.test_sources import fingerprint
from tests.faults import runs

pytestmark = pytest.mark.slow

TEXTS = [random.Random(number).randbytes(500).hex() for number in range(400)]
ALWAYS = 50


def lines(*values):
    return "".join(json.dumps({"text": value}) + "\n" for value in values).encode()


def examples(source):
    data = runs.documents(train=source, validation=[{"text": "a"}], metadata=None, cache_dir="cache")
    return len(data.pipeline.split("train"))


@pytest.fixture
def url(site):
    site.files["/a.jsonl"] = lines(*TEXTS)
    return f"{site.url}/a.jsonl?signature=secret"


@pytest.mark.parametrize("has_ranges", [True, False])
def test_passing_faults_lose_and_repeat_nothing(site, url, has_ranges):
    site.has_ranges = has_ranges
    site.faults = [429, "hang up", 503, "cut", 500, "cut"]
    assert texts(url) == TEXTS
    assert site.faults == []


def test_a_download_that_makes_progress_is_never_given_up(site, url, monkeypatch):
    monkeypatch.setattr(web, "RETRIES", 1)
    monkeypatch.setattr(web, "HEAD_BYTES", 1024)
    site.faults = ["cut"] * 6
    assert texts(url) == TEXTS


def test_retry_after_is_honoured(site, url, monkeypatch):
    waits = []
    monkeypatch.setattr("urllib3.util.retry.time.sleep", waits.append)
    site.faults = [429]
    site.fault_headers = {"Retry-After": "17"}
    assert texts(url) == TEXTS
    assert waits == [17]


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [
        (403, "403 Forbidden", 1),
        (404, "missing.*404", 1),
        (429, "429", 6),
        (503, "503", 6),
        ("hang up", "no answer", 6),
    ],
)
def test_giving_up_names_the_status_and_not_the_signature(site, url, fault, message, tries):
    site.faults = [fault] * ALWAYS
    with pytest.raises(MetalmError, match=message) as error:
        texts(url)
    assert "secret" not in str(error.value)
    assert len(site.requests) == tries


def test_two_versions_of_a_file_are_never_joined(site, url, monkeypatch):
    versions = iter([lines(*TEXTS), lines(*TEXTS[::-1]), lines(*TEXTS)])
    monkeypatch.setattr(site, "content", lambda path: (next(versions), {}))
    site.faults = ["cut"]
    with pytest.raises(MetalmError, match="changed on the server"):
        texts(url)
    site.faults = ["cut"]
    site.has_versions = False
    with pytest.raises(MetalmError, match="broke off"):
        texts(url)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_parquet_is_read_with_or_without_ranges(site, has_ranges):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": TEXTS}), file, row_group_size=150)
    site.files["/a.parquet"] = file.getvalue()
    site.has_ranges = has_ranges
    site.faults = [None, 503, None, "cut"]
    assert texts(f"{site.url}/a.parquet") == TEXTS


def test_a_server_that_refuses_head_gives_the_same_fingerprint(site, url):
    usual = fingerprint(url)
    site.faults = [403]
    assert fingerprint(url) == usual


def test_headers_from_fsspecs_settings_are_sent(site, url, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Token": "dummy"}})
    fingerprint(url)
    assert site.requests[0][1]["X-Token"] == "dummy"


@pytest.mark.parametrize("has_versions", [True, False])
@pytest.mark.parametrize(("fault", "message"), [(401, "401"), (403, "403"), (404, "missing"), ("hang up", "no answer")])
def test_a_server_that_refuses_or_fails_is_not_answered_from_the_cache(site, url, has_versions, fault, message):
    site.has_versions = has_versions
    site.files["/a.jsonl"] = lines("a", "b", "c")
    assert examples(url) == 3
    site.faults = [fault] * ALWAYS
    with pytest.raises(MetalmError, match=message):
        examples(url)


def test_the_hub_streams_the_commit_that_was_fingerprinted(hub, tmp_path):
    hub.commit({"train.jsonl": lines("old")})
    before = fingerprint("owner/news")
    hub.faults = [429, 503]
    (shard,) = list_shards("owner/news", ReadOptions(), "train", tmp_path)
    hub.commit({"train.jsonl": lines("new")})
    assert [record.fields["text"] for record in shard.records(ReadOptions(), ["text"])] == ["old"]
    assert fingerprint("owner/news") != before
    assert texts("owner/news") == ["new"]
    with pytest.raises(MetalmError, match="no such file or folder, and it did not load from the Hub"):
        fingerprint("owner/other")


def test_only_an_offline_run_takes_a_hub_data_set_at_its_last_known_commit(hub, monkeypatch):
    hub.commit({"train.jsonl": lines("a", "b")})
    hub.faults = [503] * ALWAYS
    with pytest.raises(MetalmError, match="the Hub answered 503"):
        examples("owner/news")
    hub.faults = []
    assert examples("owner/news") == 2
    for fault in (403, 429, 503, "hang up"):
        hub.faults = [fault] * ALWAYS
        with pytest.raises(MetalmError, match="Hub"):
            examples("owner/news")
    hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert examples("owner/news") == 2
    assert hub.requests == []
