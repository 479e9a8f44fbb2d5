"""The files that weights stay in, and handles on ranges of them."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tensorcse.errors import InputError

BLOCK_BYTES = 1 << 20
_LFS_POINTER = b"version https://git-lfs"


class Source:
    """A file as it was when first seen. It is opened for each read: a model can have thousands."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError("is a folder" if path.is_dir() else "is not a regular file")
            with path.open("rb") as file:
                head = file.read(len(_LFS_POINTER))
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}") from error
        if head == _LFS_POINTER:
            raise InputError("is a Git LFS pointer; fetch the real file with `git lfs pull`")
        self.size = status.st_size
        self._version = _version(status)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                if _version(os.fstat(file.fileno())) != self._version:
                    raise self.changed()
                yield file
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}") from error

    def changed(self) -> InputError:
        return InputError(f"{self.path} changed while it was in use")


@dataclass(frozen=True, slots=True)
class FileRange:
    """A tensor's bytes within a file. Reading in blocks, unlike mapping, keeps them out of RSS."""

    source: Source
    offset: int
    nbytes: int

    def blocks(self, limit: int | None = None) -> Iterator[bytes]:
        left = self.nbytes if limit is None else min(limit, self.nbytes)
        with self.source.open() as file:
            file.seek(self.offset)
            while left:
                block = file.read(min(left, BLOCK_BYTES))
                if not block:
                    raise self.source.changed()
                left -= len(block)
                yield block


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
