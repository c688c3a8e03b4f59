"""The container: NumPy's .npz, a zip of .npy arrays, with one JSON member that describes them."""

import json
import zlib
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

import gibbs_jax
from gibbs_jax.storage.atomic import PathLike, replacing
from gibbs_jax.storage.errors import FileError
from gibbs_jax.storage.values import decode, encode

NAME, FORMAT, CONTENTS = "gibbs_jax.fit", 1, "fit.json"
# What zipfile, json and NumPy raise, between them, for bytes that are not what they should be.
_DAMAGE = (
    *(BadZipFile, EOFError, LookupError, NotImplementedError, OSError, OverflowError),
    *(RuntimeError, SyntaxError, TypeError, ValueError, zlib.error),
)


def write(path: PathLike, document: dict[str, Any]) -> None:
    """Write the file atomically. Arrays go out in pieces, so that none is copied whole."""
    arrays: dict[str, np.ndarray] = {}
    head = {"format": NAME, "version": FORMAT, "written_by": gibbs_jax.__version__}
    text = json.dumps(encode(head | document, "", arrays), allow_nan=False)
    with replacing(path) as file, ZipFile(file, "w") as archive:
        archive.writestr(CONTENTS, text)
        for name, array in arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read(path: PathLike) -> dict[str, Any]:
    """The document, with every array checked against its CRC."""
    with open(Path(path).expanduser(), "rb") as file:
        if file.read(2) != b"PK":
            raise _no_fit(path)
        try:
            with ZipFile(file) as archive:
                if CONTENTS not in archive.namelist():
                    raise _no_fit(path)
                document = json.loads(archive.read(CONTENTS))
                _check_format(path, document)
                return decode(document, partial(_read_array, archive))
        except FileError:
            raise
        except _DAMAGE as error:
            raise damaged(path, error) from error


def damaged(path: PathLike, error: Exception) -> FileError:
    is_cut = "not a zip file" in str(error)
    cause = "its end is missing" if is_cut else f"{type(error).__name__}: {error}"
    return FileError(
        f"{path} is truncated or damaged ({cause}). If it is a copy, copy it again; "
        "otherwise the run must be repeated."
    )


def _no_fit(path: PathLike) -> FileError:
    return FileError(
        f"{path} is not a saved fit, or is damaged: it is no .npz archive with a {CONTENTS} from "
        "gibbs_jax. Name a file that `fit.save` or a checkpoint wrote."
    )


def _check_format(path: PathLike, document: Any) -> None:
    if not isinstance(document, dict) or document.get("format") != NAME:
        raise _no_fit(path)
    if document["version"] > FORMAT:
        raise FileError(
            f"{path} has format {document['version']}, which is newer than format {FORMAT}, the "
            f"last that gibbs_jax {gibbs_jax.__version__} can read. Upgrade gibbs_jax: version "
            f"{document.get('written_by')} wrote the file."
        )


def _read_array(archive: ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # The CRC is checked only at the end of a member.
            raise ValueError(f"{name} is longer than its header says")
    return array
