"""G15 and G16 for sources on a server: no stale store, and no credential in the cache."""

from pathlib import Path

import pytest

from datamodules.read import shards
from metalm import MetalmError
from tests.batches import data_module
from tests.datamodules.test_changing_files import lines, trained_on


@pytest.fixture(params=["web", pytest.param("bucket", marks=pytest.mark.slow)])
def remote(request):
    """A source, and a function that puts texts in its one file."""
    if request.param == "web":
        site = request.getfixturevalue("site")
        return f"{site.url}/a.jsonl", lambda texts: site.files.update({"/a.jsonl": lines(texts).encode()})
    s3 = request.getfixturevalue("s3")
    return "s3://bucket/corpus", lambda texts: s3.files.pipe("bucket/corpus/a.jsonl", lines(texts).encode())


def test_a_file_that_is_replaced_after_its_listing_leaves_no_store_under_the_old_version(remote):
    source, put = remote
    read_file = shards.read_file
    put(["salt"])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(MetalmError, match=r"a\.jsonl changed while"):
        patch.setattr(shards, "read_file", lambda *arguments: [put(["dawn"]), read_file(*arguments)][1])
        trained_on(source)
    assert trained_on(source) == ["dawn"]
    put(["salt"])
    assert trained_on(source) == ["salt"]


def test_a_file_without_a_version_is_compared_by_its_content_whenever_it_is_fetched(site):
    site.has_versions = False
    url = f"{site.url}/a.jsonl"
    site.files["/a.jsonl"] = lines(["salt"]).encode()
    split = data_module(url, cache_dir="cache").pipeline.split("train")
    assert [record.fields["text"] for record in split.records()] == ["salt"]
    site.files["/a.jsonl"] = lines(["dawn"]).encode()
    with pytest.raises(MetalmError, match=r"a\.jsonl changed while"):
        list(split.records())
    assert trained_on(url) == ["dawn"]


@pytest.mark.parametrize("has_versions", [True, False])
@pytest.mark.parametrize(("user", "query"), [("user:dummy-1@", ""), ("dummy-2@", ""), ("", "?signature=dummy-3")])
def test_no_credential_of_a_url_reaches_the_cache(site, user, query, has_versions):
    site.has_versions = has_versions
    site.files["/a.jsonl"] = (lines(["salt"]) + "broken\n").encode()
    url = site.url.replace("://", f"://{user}") + f"/a.jsonl{query}"
    running = data_module(url, ["title"], on_bad_record="skip", cache_dir="cache")
    running.setup()
    written = [path for path in Path("cache").rglob("*") if path.is_file()]
    assert {"bad_records.jsonl", "manifest.json"} <= {path.name for path in written}
    assert not [path for path in written if b"dummy" in bytes(path) + path.read_bytes()]
