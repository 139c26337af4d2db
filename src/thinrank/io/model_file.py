"""The model container: safetensors, with one versioned JSON document in its metadata."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any, get_origin, get_type_hints

import numpy as np
import safetensors
import safetensors.numpy

from thinrank.core.arrays import FloatArray, is_complex
from thinrank.core.errors import InputError, ModelFileError
from thinrank.io.atomic import open_atomic
from thinrank.io.parsing import check_declared_size, convert_parse_errors

FORMAT_VERSION = 1
_METADATA_KEY = "thinrank"
_COMPLEX_DTYPES = {"float32": np.complex64, "float64": np.complex128}


def _compute_checksum(stored: dict[str, FloatArray], metadata: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(stored):
        checksum = zlib.crc32(stored[name].data, checksum)
    return checksum


def write_model_file(path: Path, arrays: dict[str, FloatArray], metadata: dict[str, Any]) -> None:
    """Write arrays and metadata atomically."""
    complex_names = sorted(name for name, array in arrays.items() if is_complex(array))
    stored = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    for name in complex_names:  # safetensors has no complex128.
        stored[name] = stored[name].view(stored[name].real.dtype)
    metadata = {"format_version": FORMAT_VERSION, "complex": complex_names, **metadata}
    document = json.dumps({**metadata, "crc32": _compute_checksum(stored, metadata)})
    with open_atomic(path) as file:
        file.write(safetensors.numpy.save(stored, {_METADATA_KEY: document}))


def read_model_file(path: Path) -> tuple[dict[str, FloatArray], dict[str, Any]]:
    """Return the arrays and metadata of a model file, after verifying its version and checksum."""
    if not path.is_file():
        raise ModelFileError(f"There is no model file at {path}.")
    try:
        with convert_parse_errors(path, "a thinrank model file"):
            with safetensors.safe_open(path, "np") as file:
                metadata = _read_metadata(path, (file.metadata() or {}).get(_METADATA_KEY))
                check_declared_size(path, (path.stat().st_size,), np.uint8)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if metadata.pop("crc32", None) != _compute_checksum(arrays, metadata):
                raise ModelFileError(f"{path} is corrupt: its contents do not match its checksum.")
            for name in metadata["complex"]:
                arrays[name] = arrays[name].view(_COMPLEX_DTYPES[arrays[name].dtype.name])
            return arrays, metadata
    except InputError as error:
        raise ModelFileError(str(error)) from error.__cause__


def _read_metadata(path: Path, document: str | None) -> dict[str, Any]:
    if document is None:
        raise ModelFileError(f"{path} is another program's safetensors file, not a thinrank model.")
    try:
        metadata: dict[str, Any] = json.loads(document)
        is_newer = metadata["format_version"] > FORMAT_VERSION
    except (KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} is corrupt: its metadata cannot be read.") from error
    if is_newer:
        raise ModelFileError(
            f"{path} has the newer format version {metadata['format_version']}, and this release "
            f"reads up to {FORMAT_VERSION}; upgrade thinrank."
        )
    return metadata


def parse_record[Record](record_type: type[Record], values: dict[str, Any]) -> Record:
    """Invert `dataclasses.asdict`. Raise if a value does not have its field's type."""
    values = {**values}
    for name, expected_type in get_type_hints(record_type).items():
        if isinstance(expected_type, type) and dataclasses.is_dataclass(expected_type):
            values[name] = parse_record(expected_type, values[name])
        elif expected_type is float and type(values[name]) is int:
            values[name] = float(values[name])
        elif type(values[name]) not in (expected_type, get_origin(expected_type)):
            raise TypeError(
                f"{name} is not of type {expected_type.__name__}, but {type(values[name]).__name__}"
            )
        elif expected_type is str and not values[name].isprintable():
            raise ValueError(f"{name} has unprintable characters")
    return record_type(**values)
