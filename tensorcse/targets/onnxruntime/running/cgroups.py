"""The memory that Linux's control groups still allow, as in a container. Elsewhere, infinity."""

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ADVICE = "raise the container's memory limit, or use smaller inputs"

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 62  # version 1 has no word for it
_SPARE_SHARE, _LEAST_SPARE, _MOST_SPARE = 0.04, 32 << 20, 512 << 20


class _Version(NamedTuple):
    """The names of files, and of the entries in `memory.stat` that the kernel can reclaim."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]


_V1 = _Version(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Version(
    ("memory.max", "memory.high"),  # past the second, a process is slowed to a crawl
    "memory.current",
    ("active_file", "inactive_file", "slab_reclaimable"),
)


class _Group(NamedTuple):
    folder: Path
    version: _Version
    limit: float

    def free(self) -> float:
        """Less a spare, for what a process touches between two looks at it."""
        stat = _stat(self.folder)
        cache = sum(stat.get(name, 0) for name in self.version.reclaimable)
        used = max(int(_text(self.folder / self.version.usage) or 0) - cache, 0)
        return self.limit - used - min(max(_SPARE_SHARE * self.limit, _LEAST_SPARE), _MOST_SPARE)


def free_bytes() -> float:
    """Under the tightest limit, of this process's group and those that enclose it."""
    return _free(list(_limited_groups()))


class Room:
    """Follows what is free while the process `pid` grows."""

    def __init__(self, pid: int) -> None:
        self._pid, self._groups = pid, list(_limited_groups())
        self._allowed = _free(self._groups) + _private_bytes(pid)

    def left(self) -> float:
        """A group's figures count the other processes too, but may lag behind."""
        return min(_free(self._groups), self._allowed - _private_bytes(self._pid))


def _free(groups: list[_Group]) -> float:
    return min((group.free() for group in groups), default=math.inf)


def _limited_groups() -> Iterator[_Group]:
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version = _V1 if controllers else _V2
        for folder in _folders(_MOUNT / controllers, PurePosixPath(path).parts[1:]):
            texts = (_text(folder / name) for name in version.limits)
            limits = [int(text) for text in texts if text.isdigit()]
            # Version 1 also tells of the groups above those that a container sees.
            limits.append(_stat(folder).get("hierarchical_memory_limit", _NO_LIMIT))
            if min(limits) < _NO_LIMIT:
                yield _Group(folder, version, min(limits))


def _folders(mount: Path, names: tuple[str, ...]) -> list[Path]:
    """A container may mount only its own part of the tree, and still see the whole path."""
    while names and not os.path.isdir(mount / names[0]):  # noqa: PTH112 - it never raises
        names = names[1:]
    return [mount.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def _stat(folder: Path) -> dict[str, int]:
    pairs = (line.split() for line in _text(folder / "memory.stat").splitlines())
    return {name: int(value) for name, value in pairs}


def _private_bytes(pid: int) -> int:
    pages = _text(Path(f"/proc/{pid}/statm")).split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0


def _text(path: Path) -> str:
    """Empty for a file that this system, or this group, does not have."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
