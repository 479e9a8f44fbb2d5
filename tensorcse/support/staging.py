"""Replacing a model and its data file in a way that a failure or a kill cannot tear.

Both are written to a hidden folder beside the target. The data file then takes a name that no
other file has, and the model moves last: whichever model is in place, its data is too.
"""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensorcse.errors import InputError
from tensorcse.support.files import Output, data_inputs, data_names, reporting, require_outputs


@contextmanager
def staging(path: Path, data_files: Iterable[Path]) -> Iterator[Stage]:
    require_outputs([Output("the output", path)], data_inputs(data_files))
    with (
        reporting(path),
        tempfile.TemporaryDirectory(prefix=".tensorcse-", dir=path.parent) as folder,
    ):
        stage = Stage(path, Path(folder))
        yield stage
        stage.commit()


class Stage:
    """Write the data file first, if there is one, since the model has to name it."""

    def __init__(self, target: Path, folder: Path) -> None:
        self._target, self._folder = target, folder
        self.model_path = folder / target.name
        self.data_name: str | None = None
        self.nbytes = 0

    def write_data(self, pieces: Iterable[bytes]) -> str:
        """Returns the file's name, which it will also have beside the target."""
        written = self.model_path  # free until the model is written
        self._write(written, pieces)
        self.data_name = next(
            name
            for name in data_names(self._target)
            if not os.path.lexists(taken := self._target.with_name(name)) or _same(taken, written)
        )
        written.rename(self._folder / self.data_name)
        return self.data_name

    def write_model(self, pieces: Iterable[bytes]) -> None:
        self._write(self.model_path, pieces)

    def commit(self) -> None:
        with ExitStack() as undo:
            if self.data_name is not None:
                written = self._folder / self.data_name
                final = self._target.with_name(self.data_name)
                if not _same(final, written):
                    try:
                        final.touch(exist_ok=False)
                    except FileExistsError:
                        raise InputError(f"{self._target}: another run is writing it") from None
                    undo.callback(self._remove_unless_committed, final)
                    written.replace(final)
            self.model_path.replace(self._target)

    def _remove_unless_committed(self, data_file: Path) -> None:
        if self.model_path.exists():
            data_file.unlink()

    def _write(self, path: Path, pieces: Iterable[bytes]) -> None:
        with path.open("xb") as file:
            file.writelines(pieces)
            self.nbytes += file.tell()
            if self._target.exists():
                shutil.copymode(self._target, path)
                # Waiting for the disk is slow, and pays only where a power cut could lose a file.
                file.flush()
                os.fsync(file.fileno())


def _same(existing: Path, written: Path) -> bool:
    """Whether `existing` can serve in place of `written`, so that a second run adds no file."""
    # onnx refuses to load data through a link of either kind.
    plain = existing.is_file() and not existing.is_symlink() and existing.stat().st_nlink == 1
    return plain and filecmp.cmp(existing, written, shallow=False)
