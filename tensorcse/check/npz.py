"""Arrays from an .npz file."""

import os
import warnings
import zipfile
from typing import Any

import numpy as np

from tensorcse.errors import InputError
from tensorcse.support.text import one_line

_REMEDY = "write one with numpy.savez(path, name=array)"


def read_npz(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Raises InputError with a message that follows the file's name."""
    try:
        archive = zipfile.ZipFile(path)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from error
    except Exception as error:
        raise InputError(f"is not an .npz file, or is cut off; {_REMEDY}") from error
    with archive:
        return {name.removesuffix(".npy"): _read(archive, name) for name in archive.namelist()}


def _read(archive: zipfile.ZipFile, name: str) -> Any:
    try:
        # The header is parsed as Python, which warns of much that damage makes of it.
        with archive.open(name) as file, warnings.catch_warnings(action="ignore"):
            array = np.lib.format.read_array(file, allow_pickle=False)
            # The checksum is compared at the end only, which a damaged shape would stop short of.
            if file.read(1):
                raise ValueError("it is longer than its shape says")
    except MemoryError as error:
        raise InputError(f"is damaged, or there is too little memory for {name!r}") from error
    except Exception as error:  # each decompressor and parser has errors of its own
        raise InputError(
            f"is damaged, or holds something other than plain arrays "
            f"({name!r}: {one_line(error)}); {_REMEDY}"
        ) from error
    return array
