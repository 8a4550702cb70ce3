"""Say in one line what is wrong with a disk or a bucket."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from typing import Any

from datamodules.errors import MetalmError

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
    import fsspec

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
