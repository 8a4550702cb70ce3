"""Reach a disk or a bucket, write a file there whole or not at all, and lock it."""

import contextlib
import errno
import fcntl
import json
import os
import posixpath
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import fsspec
import psutil
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from datamodules.errors import MetalmError, log

PARTIAL = ".partial"


@contextlib.contextmanager
def atomic_write(
    path: str | Path, filesystem: AbstractFileSystem | None = None, partial: str | None = None
) -> Iterator[str]:
    """Give a temporary path to write, and rename it to `path` if the block ends without an error.

    A caller that holds a lock may name the `partial` path, so that its next attempt finds what a killed one left.
    """
    filesystem = filesystem or LocalFileSystem()
    is_local = isinstance(filesystem, LocalFileSystem)
    partial = partial or f"{path}.{uuid.uuid4().hex[:8]}{PARTIAL}"
    folder = os.path.dirname(path) or "."
    filesystem.makedirs(folder, exist_ok=True)
    try:
        yield partial
        if is_local:
            # Otherwise a crash could leave the new name over blocks that were never written.
            for written in [*Path(partial).glob("*"), Path(partial)]:
                _sync(written)
            os.replace(partial, path)
            with contextlib.suppress(OSError):
                _sync(folder)  # The new name reaches the disk before the caller deletes anything older.
        else:
            filesystem.mv(partial, path)
    finally:
        remove = shutil.rmtree if is_local and os.path.isdir(partial) else filesystem.rm_file
        with contextlib.suppress(OSError):
            remove(partial)


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


# tokenizers and safetensors are written in Rust, and raise their own types.
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")
_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space, then run it again."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check the permissions, or choose another place."),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "A file stands where a folder is needed. Choose another place."),
    errno.EISDIR: "A folder stands where a file is needed. Choose another place.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


def resolve_url(url: str) -> tuple[Any, str]:
    """The file system of a path or a URL, and the path within it."""
    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise MetalmError(f"{url}: fsspec cannot open this kind of URL: {error}") from error


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    """Report any failure as a `MetalmError` about `url`, since each bucket's client has exceptions of its own."""
    try:
        yield
    except MetalmError:
        raise
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise MetalmError(f"Cannot reach {url}: {cause}. Check the URL, the network and your credentials.") from error


def disk_fault(error: BaseException | None) -> OSError | None:
    """The full disk, read-only folder or impossible path that caused an error, if one did."""
    while error is not None and not isinstance(error, MetalmError):
        rust = _RUST_ERROR.search(str(error))
        if rust and not isinstance(error, OSError):
            code = int(rust[1])
            error = OSError(code, os.strerror(code))
        if isinstance(error, PermissionError) or (isinstance(error, OSError) and error.errno in _REMEDIES):
            return error
        error = error.__cause__
    return None


@contextlib.contextmanager
def explaining_disks(place: str, note: str = "") -> Iterator[None]:
    """Report a disk fault as a `MetalmError` with a remedy. It names `place` if the system's error names no file."""
    try:
        yield
    except Exception as error:
        fault = disk_fault(error)
        if fault is None:
            raise
        remedy = _REMEDIES.get(fault.errno or 0, _REMEDIES[errno.EACCES])
        action = "write to" if remedy == _REMEDIES[errno.ENOSPC] else "use"
        cause = fault.strerror or fault
        raise MetalmError(f"Cannot {action} {fault.filename or place}: {cause}.{note}\n{remedy}") from error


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


@contextlib.contextmanager
def whole_file(url: str) -> Iterator[IO[bytes]]:
    """A failure leaves what was at `url` as it was, and the next attempt clears what a killed one left."""
    filesystem, target = resolve_url(url)
    is_local = isinstance(filesystem, LocalFileSystem)
    try:
        if is_local and os.path.exists(target) and not os.path.isfile(target):  # A pipe or a device.
            with open(target, "wb") as stream:
                yield stream
            return
        if is_local:
            target = os.path.realpath(target)
        folder, name = posixpath.split(target)
        # Hidden, so that what a killed run leaves behind is not read as part of the folder's corpus.
        partial = f"{folder}/.{name}{PARTIAL}"
        with locked(url, f"Another process is writing {url}. Wait for it, or choose another output."):
            _remove_old_partials(filesystem, folder, name)
            with atomic_write(target, filesystem, partial), filesystem.open(partial, "wb") as stream:
                yield stream
    except OSError as error:
        raise MetalmError(f"{url}: cannot be written: {error}. Free some space, or choose another output.") from error


def _remove_old_partials(filesystem: Any, folder: str, name: str) -> None:
    """Earlier releases gave each attempt a name of its own."""
    with contextlib.suppress(OSError):
        for path in filesystem.ls(folder, detail=False):
            if re.fullmatch(rf"\.{re.escape(name)}\.[0-9a-f]{{8}}\.partial", posixpath.basename(path)):
                filesystem.rm_file(path)
