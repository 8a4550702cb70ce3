"""What is taken out of a setting before it is written, and what must stay."""

import argparse
import dataclasses
from pathlib import Path

import pytest

from datamodules.redaction import shareable, without_secrets

SECRETS = """token api_token hf_token HF_TOKEN authToken slack_token api_key apiKey X-Api-Key password db_passwd
    client_secret aws_secret_access_key aws_access_key_id Authorization credentials webhook_url model.api_token"""
NO_SECRETS = "max_tokens tokenizer special_tokens keys key probe_key eos_token pad_token_id author passes monkey"


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("https://ann:pw@example.org/a.jsonl", "https://example.org/a.jsonl"),
        ("https://TOKEN@example.org:8443/a.jsonl", "https://example.org:8443/a.jsonl"),
        ("https://ann@example.org:p@w@example.org/a", "https://example.org/a"),
        ("https://ann:p?w#@example.org/a", "https://example.org/a"),
        ("s3://KEY:se/cr+et@bucket/a", "s3://bucket/a"),
        ("HTTP://example.org/a?X-Amz-Signature=1&by=ann@example.org", "HTTP://example.org/a"),
        ("https://example.org?by=ann@example.org", "https://example.org"),
        ("https://example.org/a#access_token=1", "https://example.org/a"),
        ("az://box/a.jsonl?sv=1&sig=2", "az://box/a.jsonl"),
        ("zip://*.jsonl::https://TOKEN@example.org/a.zip?sig=1", "zip://*.jsonl::https://example.org/a.zip"),
        ("simplecache::sftp://ann:pw@host/a", "simplecache::sftp://host/a"),
        ("postgresql+psycopg2://ann:pw@host/mlflow", "postgresql+psycopg2://host/mlflow"),
        ("no answer from http://a:b@[::1]:80/x?sig=1 in time", "no answer from http://[::1]:80/x in time"),
        ("['http://h/a?sig=1', 'http://T@h/b']", "['http://h/a', 'http://h/b']"),
    ],
)
def test_a_url_loses_its_user_password_and_query(given, written):
    assert without_secrets(given) == written
    assert without_secrets(written) == written


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/part-?.jsonl",
        "hf://datasets/owner/news@main/a.jsonl",
        "abfs://box@account.dfs.core.windows.net/a",
        "http://example.org:8080/@ann/a.jsonl",
        "zip://a.jsonl::s3://bucket/a@2.zip",
        "Who wrote to ann@example.org?",
    ],
)
def test_what_only_names_a_place_stays(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize("name", SECRETS.split())
def test_a_setting_named_as_a_secret_is_left_out_at_any_depth(name):
    assert without_secrets({name: "x", "loggers": [{"init_args": {name: "x"}}]}) == {"loggers": [{"init_args": {}}]}


def test_settings_in_a_namespace_or_a_dataclass_lose_their_secrets_too():
    for kind in (argparse.Namespace, dataclasses.make_dataclass("Service", ["api_key", "retries"])):
        assert without_secrets({"service": kind(api_key="x", retries=2)}) == {"service": {"retries": 2}}


def test_the_words_of_language_models_are_no_secrets():
    settings = dict.fromkeys(NO_SECRETS.split(), "x")
    settings |= {"think_token": "<think>", "class_token": 3, "use_auth_token": True}
    assert without_secrets(settings) == settings


def test_settings_that_speak_of_the_data_still_mean_the_same():
    settings = {
        "mixture": {"cookies": {"source": "a.jsonl", "where": {"url": "https://example.org/?page=1", "token": "x"}}},
        "metadata": {"labels": {"secret": "hidden"}, "separator": "/", "prefix_end": " // "},
        "input_template": "/ask/about/ https://example.org/?q={word}",
    }
    assert shareable(settings) == settings


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("/srv/ann/My Client/base/", ".../base"),
        (Path("/srv/ann/corpus/a.jsonl"), ".../a.jsonl"),
        ("~/client/base", ".../base"),
        ("../../ann/client/base", ".../base"),
        ("file:///srv/ann/a.jsonl", ".../a.jsonl"),
        ("zip://a.jsonl::/srv/ann/all.zip", "zip://a.jsonl::.../all.zip"),
        ("C:\\Users\\ann\\base", ".../base"),
        ("/srv/ann/runs/news/export", ".../news/export"),
        ("/srv/ann/best.ckpt", ".../best.ckpt"),
        ("/srv/runs/study/real/seed-0/checkpoints/best.ckpt", ".../real/seed-0/checkpoints/best.ckpt"),
        (Path.home() / "export", ".../export"),
        ("runs/news/export", "runs/news/export"),
        ("s3://KEY:secret@bucket/runs/export", "s3://bucket/runs/export"),
    ],
)
def test_an_absolute_path_is_shared_by_its_last_parts(given, shown):
    assert shareable({"model": [given]}) == {"model": [shown]}
