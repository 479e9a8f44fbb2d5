"""The versioned JSON files that users keep: plans, policies and profiles."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorcse.errors import InputError
from tensorcse.support.staging import staging

MAX_FILE_BYTES = 256 << 20
SHIPPED = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class Format:
    """`remedy` tells a user how to get a good file. Every earlier version opens too."""

    kind: str
    version: int
    remedy: str

    def dumps(self, fields: Mapping[str, Any], indent: int | None = None) -> str:
        head = {"format": f"tensorcse {self.kind}", "version": self.version}
        return json.dumps({**head, **fields}, indent=indent, allow_nan=False) + "\n"

    def save(self, path: Path, fields: Mapping[str, Any]) -> None:
        """A failure or a kill leaves the old file whole."""
        with staging(path, ()) as stage:
            stage.write_model([self.dumps(fields).encode()])

    def load[T](self, path: Path, build: Callable[[dict[str, Any]], T]) -> T:
        """`build` may fail in any of the ways in which wrong JSON makes Python fail."""
        data = self.read(path)
        if not self.describes(data):
            raise InputError(f"{path}: not a {self.kind}; {self.remedy}")
        if (version := data.get("version")) not in range(1, self.version + 1):
            raise InputError(f"{path}: {self.kind} version {version!r} needs another tensorcse")
        try:
            return build(data)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = f"{error!r:.200}"
            raise InputError(
                f"{path}: the {self.kind} is damaged ({cause}); {self.remedy}"
            ) from error

    def describes(self, data: object) -> bool:
        return isinstance(data, dict) and data.get("format") == f"tensorcse {self.kind}"

    def read(self, path: Path) -> Any:
        try:
            with path.open("rb") as file:
                text = file.read(min(path.stat().st_size or MAX_FILE_BYTES, MAX_FILE_BYTES) + 1)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        if len(text) > MAX_FILE_BYTES:
            raise InputError(f"{path}: a {self.kind} is at most {MAX_FILE_BYTES >> 20} MiB")
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}: the {self.kind} is damaged (not JSON: {error}); {self.remedy}"
            ) from error
