"""Files on a disk or in a bucket: saying what is wrong with the place, writing a file whole, and locking one.

Nothing here uses the file system's own locks. On a cluster those may hold on one node only, or fail, and a bucket has
none. A process shows that it is alive by its id on the same machine, and by a heartbeat on any other.
"""

import contextlib
import errno
import hashlib
import json
import os
import posixpath
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import fsspec
import psutil
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from datamodules.errors import MetalmError, log

PARTIAL = ".partial"
_WITH_FOLDERS = ("file", "sftp", "ftp", "smb", "hdfs", "webhdfs")
_LOCK_VERSION = 1
_BEAT_SECONDS = 10
_MISSED_BEATS = 3
_ABANDONED_SECONDS = 3600  # Far more than machines' clocks differ by.
_held: set[tuple[str, int]] = set()  # Each lock of this process, with the thread that holds it.

# tokenizers and safetensors are written in Rust, and raise their own types.
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")
_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space, then run it again."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check the permissions, or choose another place."),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "A file stands where a folder is needed. Choose another place."),
    errno.EISDIR: "A folder stands where a file is needed. Choose another place.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


def resolve_url(url: str | Path, **options: Any) -> tuple[AbstractFileSystem, str]:
    """The file system of a path or a URL, and the path within it."""
    try:
        return fsspec.core.url_to_fs(str(url), **options)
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


def make_folder(url: str | Path) -> None:
    """A bucket has no folders. Asked for one, its client would try to create the bucket, which few credentials may."""
    filesystem, path = resolve_url(url)
    if filesystem.unstrip_protocol(path).partition(":")[0] in _WITH_FOLDERS:
        filesystem.makedirs(path, exist_ok=True)


@contextlib.contextmanager
def atomic_write(path: str | Path) -> Iterator[str]:
    """Give a local path at which to write a file or a folder, and rename it to `path` if the block ends well.

    A file replaces an earlier one. A folder gives way to one that is there, which another process has just finished.
    """
    folder = Path(path).parent
    folder.mkdir(parents=True, exist_ok=True)
    partial = _partial_path(Path(path))
    try:
        yield str(partial)
        # Otherwise a crash could leave the new name over blocks that were never written.
        for written in [*partial.glob("*"), partial]:
            _sync(written)
        try:
            os.replace(partial, path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        with contextlib.suppress(OSError):
            _sync(folder)  # The new name reaches the disk before the caller deletes anything older.
    finally:
        _remove(partial)


@contextlib.contextmanager
def atomic_open(url: str | Path, **storage_options: Any) -> Iterator[IO[bytes]]:
    """Write a file that appears under its name only when it is whole. A failure leaves what was there."""
    filesystem, path = resolve_url(url, **storage_options)
    if isinstance(filesystem, LocalFileSystem):
        with atomic_write(path) as partial, open(partial, "wb") as file:
            yield file
        return
    make_folder(posixpath.dirname(str(url)))
    # An upload appears when it is committed. The transaction has an instance to itself, to take in no other writes.
    uploader, _ = resolve_url(url, skip_instance_cache=True, **storage_options)
    with uploader.transaction, uploader.open(path, "wb") as file:
        yield file
    filesystem.invalidate_cache()


def write_file(url: str | Path, content: bytes) -> None:
    """As `atomic_open`, but in one request to a bucket."""
    filesystem, path = resolve_url(url)
    if isinstance(filesystem, LocalFileSystem):
        with atomic_open(path) as file:
            file.write(content)
    else:
        make_folder(posixpath.dirname(str(url)))
        filesystem.pipe_file(path, content)


@contextlib.contextmanager
def whole_file(url: str) -> Iterator[IO[bytes]]:
    """Write a command's output, which may also be a pipe or a link. This clears what a killed attempt left."""
    filesystem, path = resolve_url(url)
    is_local = isinstance(filesystem, LocalFileSystem)
    try:
        if is_local and os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as stream:
                yield stream
            return
        with locked(url, f"Another process is writing {url}. Wait for it, or choose another output."):
            if is_local:
                path = os.path.realpath(path)
                remove_abandoned(Path(path).parent)
            with atomic_open(path if is_local else url) as stream:
                yield stream
    except OSError as error:
        raise MetalmError(f"{url}: cannot be written: {error}. Free some space, or choose another output.") from error


def discard(path: Path) -> None:
    """Remove a folder so that no other process sees a part of it. One that another has just removed is no error."""
    aside = _partial_path(path)
    with contextlib.suppress(FileNotFoundError):
        os.rename(path, aside)
    _remove(aside)


def _partial_path(path: Path) -> Path:
    """It is hidden, so that what a killed process leaves is not read as part of a corpus."""
    return path.with_name(f".{path.name[:48]}.{signed_name()}{PARTIAL}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def signed_name() -> str:
    """A new name that says which process made it, for `remove_abandoned`."""
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"


def remove_abandoned(folder: Path, suffix: str = PARTIAL) -> None:
    """Remove the files and folders with a `signed_name` whose process has died.

    Those of other machines count as abandoned once nothing has been written to them for an hour.
    """
    for path in folder.glob(f"*{suffix}"):
        maker = re.search(r"([0-9a-f]{12})-(\d+)-[0-9a-f]{8}$", path.stem)
        with contextlib.suppress(OSError):  # Its process may be just finishing with it.
            if maker and maker[1] == _machine():
                if _start_time(int(maker[2])) is None:
                    _remove(path)
            elif maker:
                written = max(entry.stat().st_mtime for entry in [path, *path.glob("*")])
                if time.time() - written > _ABANDONED_SECONDS:
                    _remove(path)


def _machine() -> str:
    """Names the processes whose ids this one can look up. Containers may share a host name, but not their ids."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:12]


def _start_time(pid: int) -> float | None:
    """When a process started, or None if it has ended. This tells it from a later process with the same pid.

    On Linux it is counted from the boot, since the time of day that psutil gives moves whenever the clock is set.
    """
    try:
        boot = psutil.boot_time() if psutil.LINUX else 0
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else round(process.create_time() - boot, 2)
    except psutil.Error:
        return None


def start_heartbeat(beat: Callable[[], object]) -> Callable[[], None]:
    """Call `beat` at intervals, until the function that this returns is called."""
    done = threading.Event()
    beating = threading.RLock()

    def keep_beating() -> None:
        while not done.wait(_BEAT_SECONDS):
            with beating, contextlib.suppress(Exception):  # The next beat may get through.
                if not done.is_set():
                    beat()

    def stop() -> None:
        with beating:
            done.set()

    threading.Thread(target=keep_beating, daemon=True).start()
    return stop


class InUse(MetalmError):
    """A live process holds the lock."""


@contextlib.contextmanager
def locked(url: str | Path, refusal: str | None = None) -> Iterator[None]:
    """Keep a file or a folder to this thread, which may take its own lock again. A killed process blocks nobody.

    If another has it, raise `InUse` with the `refusal`, or wait if there is none.
    """
    lock = _LockFile(url)
    holder = (lock.filesystem.unstrip_protocol(lock.path), threading.get_ident())
    if holder in _held:
        yield
        return
    with contextlib.ExitStack() as stack:
        # A finished run may be read from a read-only place. A write there fails later, with its own message.
        with reaching(str(url)), contextlib.suppress(OSError if lock.is_local else PermissionError):
            lock.take(refusal)
            stack.callback(lock.remove)
            stack.callback(start_heartbeat(lock.beat))
        _held.add(holder)
        stack.callback(_held.remove, holder)
        yield


def wait_until_unlocked(url: str | Path) -> None:
    lock = _LockFile(url)
    if lock.filesystem.exists(lock.path):
        with locked(url):
            pass


class _LockFile:
    """It names its holder, who keeps rewriting it. It lies beside the place, so that a finished run stays as it is."""

    def __init__(self, url: str | Path) -> None:
        self._url = url
        self.filesystem, place = resolve_url(url)
        self.is_local = isinstance(self.filesystem, LocalFileSystem)
        folder, name = posixpath.split(os.path.realpath(place) if self.is_local else place.rstrip("/"))
        self.path = f"{folder}/.{name}.lock"

    def take(self, refusal: str | None) -> None:
        make_folder(self.filesystem.unstrip_protocol(posixpath.dirname(self.path)))
        seen, changed_at = None, 0.0
        began, has_said = time.monotonic(), False
        while (record := self._read()) is not None or not self._create():
            # Machines' clocks may differ, so watch for the file to change instead of trusting its modification time.
            has_beaten = bool(seen and record and record != seen)
            if record != seen:
                seen, changed_at = record, time.monotonic()
            is_alive = _is_alive_here(record)
            if refusal and (is_alive or (is_alive is None and has_beaten)):
                raise InUse(refusal)
            is_silent = time.monotonic() - changed_at > _MISSED_BEATS * _BEAT_SECONDS
            if record is not None and (is_alive is False or (is_alive is None and is_silent)):
                with contextlib.suppress(FileNotFoundError):
                    if self._read() == record:  # Another process may have taken it over meanwhile.
                        self.filesystem.rm_file(self.path)
                continue
            if not has_said and time.monotonic() - began > _BEAT_SECONDS:
                log.info("Waiting for another process, which has locked %s.", self._url)
                has_said = True
            # Most locks are held for a moment, so look often at first.
            time.sleep(min(0.01 + (time.monotonic() - began) / 10, _BEAT_SECONDS / 10))

    def _create(self) -> bool:
        if not self.is_local:  # Not every bucket can refuse to overwrite, so see whose write came last.
            return self.beat() == self._read()
        try:
            Path(self.path).touch(exist_ok=False)
        except FileExistsError:
            return False
        with contextlib.suppress(OSError):  # A full disk still lets the empty file hold others off for a while.
            self.beat()
        return True

    def beat(self) -> bytes:
        holder = {"host": _machine(), "pid": os.getpid(), "started": _start_time(os.getpid())}
        record = json.dumps({"format_version": _LOCK_VERSION, **holder, "beat": uuid.uuid4().hex}).encode()
        self.filesystem.pipe_file(self.path, record)
        return record

    def _read(self) -> bytes | None:
        self.filesystem.invalidate_cache(self.path)
        try:
            return self.filesystem.cat_file(self.path)
        except FileNotFoundError:
            return None

    def remove(self) -> None:
        with contextlib.suppress(Exception):  # A lock that is left behind lapses without its heartbeat.
            self.filesystem.rm_file(self.path)


def _is_alive_here(record: bytes | None) -> bool | None:
    """Whether a lock's holder is running. None if it is on another machine, or has not written its name yet."""
    try:
        holder = json.loads(record or b"")
    except ValueError:
        return None
    return holder["started"] == _start_time(holder["pid"]) if holder.get("host") == _machine() else None
