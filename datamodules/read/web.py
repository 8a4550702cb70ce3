"""Files on an HTTP server. urllib3 retries a request, and a body that breaks off is asked for from where it ended."""

import io
from collections.abc import Iterator
from typing import IO, Any

from datamodules.read.decoding import HEAD_BYTES, BlockStream

RETRIES = 5
BACKOFF_SECONDS = 0.5
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT_SECONDS = 60  # For each answer and each block, and not for a whole download.
_VERSION_HEADERS = ("ETag", "Content-MD5", "Digest", "Last-Modified")


class WebFiles:
    """The part of an fsspec file system that sources use. fsspec's own retries nothing, and hides the status."""

    protocol = ("http", "https")

    def info(self, url: str) -> dict[str, Any]:
        with _request("HEAD", url) as response:
            if response.status_code in RETRIED_STATUSES:
                raise _refusal(response)
        if not response.ok or "Content-Length" not in response.headers:
            response = _get(url)  # A signed URL does not allow HEAD.
            response.close()
        info = _info(response)
        # A time alone, in whole seconds, is no version: another file can have the same.
        return {"size": info["size"]} if info.keys() == {"size", "Last-Modified"} else info

    def invalidate_cache(self) -> None:
        """Nothing is cached."""

    def open(self, url: str, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(_Body(url), HEAD_BYTES)


class _Body(BlockStream):
    def __init__(self, url: str) -> None:
        super().__init__(b"", self._blocks_from(0))
        self._url = url
        self._position = 0
        self._response: Any = None  # `close` reads it, and is called even if `_get` raises.
        self._response = _get(url)
        self._info = _info(self._response)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._info["size"] is None:
            raise OSError("the server does not give the file's size, which this format needs")
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._info["size"]}
        position = origins[whence] + offset
        if position != self._position:
            self._disconnect()
            self._position = position
            self._block = memoryview(b"")
            self._rest = self._blocks_from(position)
        return position

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        self._position += size
        return size

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _disconnect(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None

    def _blocks_from(self, position: int) -> Iterator[bytes]:
        from requests import RequestException

        retry = _retry()
        while self._info["size"] is None or position < self._info["size"]:
            if self._response is None:
                self._reconnect(position)
            # A server that has no ranges starts again from the beginning.
            skipped = 0 if self._response.status_code == 206 else position
            try:
                for block in self._response.iter_content(HEAD_BYTES):
                    new = block[skipped:]
                    skipped -= len(block) - len(new)
                    if new:
                        position += len(new)
                        retry = _retry()
                        yield new
                return
            except RequestException as error:
                self._disconnect()
                # Without a version, the rest might be that of another file.
                if not retry.total or self._info.keys().isdisjoint(_VERSION_HEADERS):
                    raise ConnectionError(f"the download broke off after {position:,} bytes") from error
                retry = retry.increment("GET", self._url, error=error)
                retry.sleep()

    def _reconnect(self, position: int) -> None:
        has_ranges = self._info["size"] is not None
        self._response = _get(self._url, {"Range": f"bytes={position}-"} if has_ranges else {})
        now = _info(self._response)
        if any(now.get(name) != self._info.get(name) for name in ("ETag", "Last-Modified")):
            raise ConnectionError("the file changed on the server while it was being read")


def _retry() -> Any:
    from urllib3 import Retry

    return Retry(RETRIES, backoff_factor=BACKOFF_SECONDS, status_forcelist=RETRIED_STATUSES, raise_on_status=False)


def _get(url: str, headers: dict[str, str] | None = None) -> Any:
    response = _request("GET", url, headers)
    if not response.ok:
        response.close()
        raise _refusal(response)
    return response


def _request(method: str, url: str, headers: dict[str, str] | None = None) -> Any:
    import fsspec
    import requests

    # Such as a token, from FSSPEC_HTTP or fsspec's configuration files.
    settings = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
    configured = settings.get("client_kwargs", {}).get("headers", {}) | settings.get("headers", {})
    headers = configured | {"Accept-Encoding": "identity"} | (headers or {})
    with requests.Session() as session:
        for scheme in WebFiles.protocol:
            session.mount(f"{scheme}://", requests.adapters.HTTPAdapter(max_retries=_retry()))
        try:
            return session.request(method, url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        except requests.RequestException as error:
            # The error's own message has the URL's query, which may be a signature.
            cause = getattr(error.args[0], "reason", None) or type(error).__name__
            raise ConnectionError(f"no answer from the server ({cause})") from None


def _refusal(response: Any) -> OSError:
    error_class = FileNotFoundError if response.status_code in (404, 410) else ConnectionError
    return error_class(f"the server answered {response.status_code} {response.reason}")


def _info(response: Any) -> dict[str, Any]:
    headers = response.headers
    has_size = "Content-Length" in headers and headers.get("Content-Encoding", "identity") in ("identity", "")
    marks = {name: headers[name] for name in _VERSION_HEADERS if headers.get(name)}
    return {"size": int(headers["Content-Length"]) if has_size else None, **marks}
