"""Let one process at a time write to a place. A killed process's lock blocks nobody."""

import contextlib
import errno
import fcntl
import json
import os
import posixpath
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import psutil
from fsspec.implementations.local import LocalFileSystem

from datamodules.errors import MetalmError, log
from metalm.storage import reaching, resolve_url

FORMAT_VERSION = 1
_BEAT_SECONDS = 20
_MISSED_BEATS = 3
_held: set[str] = set()


class InUse(MetalmError):
    """A live process holds the lock."""


@contextlib.contextmanager
def locked(url: str, refusal: str) -> Iterator[None]:
    """Keep a file or a folder to this process, or raise `InUse` with the `refusal`. It may take its own lock again."""
    filesystem, place = resolve_url(url)
    is_local = isinstance(filesystem, LocalFileSystem)
    # Beside the place and not in it, so that a finished run stays as it is.
    folder, name = posixpath.split(os.path.realpath(place) if is_local else place.rstrip("/"))
    path = f"{folder}/.{name}.lock"
    key = filesystem.unstrip_protocol(path)
    if key in _held:
        yield
        return
    lock = _system_lock(path, refusal) if is_local else _lease(filesystem, path, url, refusal)
    with lock:
        _held.add(key)
        try:
            yield
        finally:
            _held.remove(key)


@contextlib.contextmanager
def _system_lock(path: str, refusal: str) -> Iterator[None]:
    descriptor = _open_and_lock(path, refusal)
    try:
        yield
    finally:
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.unlink(path)
            os.close(descriptor)


def _open_and_lock(path: str, refusal: str) -> int | None:
    """The locked file's descriptor, or None if the file cannot be made.

    That is no error: a finished run may be read from a read-only folder, and a write there fails with its own message.
    """
    while True:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            return None
        try:
            # Not flock, which forked data workers inherit, and keep for seconds after their parent is killed.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return descriptor  # The file system has no locks.
            os.close(descriptor)
            raise InUse(refusal) from None
        # Its last holder may have removed the file between our opening and locking it.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        os.close(descriptor)


@contextlib.contextmanager
def _lease(filesystem: Any, path: str, url: str, refusal: str) -> Iterator[None]:
    """A bucket has no locks, so the holder shows that it is alive by a heartbeat: it keeps rewriting a file."""
    done = threading.Event()

    def keep_beating() -> None:
        while not done.wait(_BEAT_SECONDS):
            with contextlib.suppress(Exception):  # The next beat may get through.
                _beat(filesystem, path)

    with reaching(url):
        if _has_live_holder(filesystem, path):
            raise InUse(refusal)
        try:
            written = _beat(filesystem, path)
        except PermissionError:
            written = None
        if written and _read(filesystem, path) != written:
            raise InUse(refusal)
    if written is None:  # As for a local folder that cannot be written.
        yield
        return
    heartbeat = threading.Thread(target=keep_beating, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        done.set()
        heartbeat.join()
        with contextlib.suppress(Exception):  # A lease that is left behind expires without its heartbeat.
            filesystem.rm_file(path)


def _has_live_holder(filesystem: Any, path: str) -> bool:
    holder = _read(filesystem, path)
    if holder is None:
        return False
    if holder.get("host") == socket.gethostname():
        return holder.get("started") == _start_time(holder["pid"])
    # Machines' clocks may differ, so wait for the file to change instead of trusting its modification time.
    log.info("Waiting up to a minute, to see whether the process on %s is still running.", holder.get("host"))
    for _ in range(10 * _MISSED_BEATS):
        time.sleep(_BEAT_SECONDS / 10)
        now = _read(filesystem, path)
        if now != holder:
            return now is not None
    return False


def _beat(filesystem: Any, path: str) -> dict[str, Any]:
    record = {
        "format_version": FORMAT_VERSION,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": _start_time(os.getpid()),
        "beat": uuid.uuid4().hex,
    }
    filesystem.pipe_file(path, json.dumps(record).encode())
    return record


def _read(filesystem: Any, path: str) -> dict[str, Any] | None:
    filesystem.invalidate_cache(path)
    try:
        return json.loads(filesystem.cat_file(path))
    except (FileNotFoundError, ValueError):
        return None


def _start_time(pid: int) -> float | None:
    """When a process started, or None if it has ended. This tells it from a later process with the same pid."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except psutil.Error:
        return None
