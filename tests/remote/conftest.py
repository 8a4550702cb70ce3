"""Real servers on 127.0.0.1. Nothing here may reach any other address."""

import socket
import threading
from urllib.parse import parse_qs

import pytest

from datamodules.read import web
from tests.remote.servers import Hub, Site, serving


@pytest.fixture(autouse=True)
def _only_this_machine(monkeypatch):
    look_up = socket.getaddrinfo

    def local_only(host, *rest, **named):
        assert host == "127.0.0.1", f"The test asked for {host}."
        return look_up(host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", local_only)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(web, "BACKOFF_SECONDS", 0)


@pytest.fixture
def site():
    with serving(Site()) as server:
        yield server


@pytest.fixture
def hub(monkeypatch, tmp_path):
    import datasets
    from huggingface_hub import HfFileSystem, constants

    with serving(Hub()) as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        settings = {
            "HF_ENDPOINT": server.url,
            "HF_HUB_OFFLINE": False,
            "HF_DATASETS_CACHE": tmp_path / "datasets",
            # These two would ask other hosts.
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        yield server
    HfFileSystem.clear_instance_cache()


class S3:
    """moto, behind a wrapper that notes each request and can refuse them."""

    def __init__(self, application):
        self.application = application
        self.requests = []
        self.copies = 0
        self.refusal = None
        self.prefix = None  # If set, requests are answered as for credentials that cover only this prefix.

    def __call__(self, environ, start_response):
        self.requests.append((environ["REQUEST_METHOD"], f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}"))
        if self.refusal or not self._is_allowed(environ):
            start_response(self.refusal or "403 Forbidden", [("Content-Length", "0")])
            return [b""]
        return self.application(environ, start_response)

    def _is_allowed(self, environ):
        self.copies += "HTTP_X_AMZ_COPY_SOURCE" in environ
        key = environ["PATH_INFO"].removeprefix("/bucket").removeprefix("/")
        if not key and environ["REQUEST_METHOD"] == "GET":
            key = parse_qs(environ["QUERY_STRING"]).get("prefix", [""])[0]
        return self.prefix is None or key.startswith(self.prefix)


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """With an empty bucket, `s3://bucket`."""
    s3fs = pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    from moto.s3.models import s3_backends
    from werkzeug.serving import WSGIRequestHandler, make_server

    class Quiet(WSGIRequestHandler):
        def log(self, *_):
            pass

    service = S3(moto.create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, service, threaded=True, request_handler=Quiet)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    s3fs.S3FileSystem.clear_instance_cache()
    service.files = s3fs.S3FileSystem()
    service.files.mkdir("bucket")
    yield service
    server.shutdown()
    server.server_close()
    s3_backends.reset()
    s3fs.S3FileSystem.clear_instance_cache()
