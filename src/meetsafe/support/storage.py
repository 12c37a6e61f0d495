"""Writing files without losing any, and our versioned safetensors format."""

import hashlib
import json
import mmap
import os
import re
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from meetsafe.support.feedback import first_line

PathLike = str | os.PathLike[str]

# The temporary files that `write_atomically` leaves behind if its process is killed.
PARTIAL_FILES = f".{16 * '[0-9a-f]'}.partial"
_HTML = rb"\A<!doctype html>"
_JSON = rb'\A\{\s*"format_version":\s*\d+,\s*"release":'
# How to recognise each kind of output that is not a safetensors file: all patterns must be found.
# They must go on matching what earlier releases wrote.
SIGNATURES = {
    # Keys of the graph's metadata, with the protobuf tags and lengths around them.
    "ONNX export": (rb"\A\x08", rb"\n\x0aalarm_rate\x12", rb"\n\x0bclass_names\x12"),
    "HTML report": (_HTML, rb"<small>MeetSafe \S+ \S+ effort "),
    "JSON report": (_JSON, rb'"evasion":'),
    "HTML comparison": (_HTML, rb"<small>MeetSafe \S+ \S+ comparison "),
    "JSON comparison": (_JSON, rb'\n "ranking":'),
    "CSV comparison": (rb"\Adetector,rank,rank_low,rank_high,caught,",),
    "HTML reproduction": (_HTML, rb"<small>MeetSafe \S+ \S+ seed "),
    "JSON reproduction": (_JSON, rb'"departures":'),
    "Markdown reproduction": (
        rb"\A### ",
        rb"### (Misses by grey-box|Do Bayesian layers detect|Do the paper's claims hold)",
    ),
    # A Software entry that names us, or Matplotlib's on a picture of 1188 by 726 pixels.
    "demo picture": (
        rb"(?s)\A\x89PNG.{0,99}(Software\0MeetSafe|IHDR\0\0\x04\xa4\0\0\x02\xd6.{17}Software\0Matp)",
    ),
}


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace the file in one step, so that an interrupted write leaves the old one."""
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            if target.is_file():
                partial.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise ValueError(f"{path}: cannot be written: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def _packed(tensor: Tensor) -> Tensor:
    # `contiguous` would keep the strides of a view with one element.
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def tensor_digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256(str(tuple(tensor.shape)).encode())
    digest.update(_packed(tensor).view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    parts = [name.encode() + tensor_digest(tensors[name]) for name in sorted(tensors)]
    return hashlib.sha256(header.encode() + b"".join(parts)).hexdigest()


def kind_of(path: PathLike) -> str | None:
    """Return the kind of our safetensors file, "" for a foreign one, and None for other files."""
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a name that is too long)
        return None
    try:
        with safe_open(path, "pt") as file:
            return str((file.metadata() or {}).get("format", "")).partition("meetsafe-")[2]
    except (SafetensorError, OSError):
        return None


def _is_of_kind(path: Path, kind: str) -> bool:
    if kind not in SIGNATURES:
        return kind_of(path) == kind
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(re.search(pattern, content) for pattern in SIGNATURES[kind])


def check_writable(folder: PathLike) -> None:
    """Raise ValueError unless files can be written in this folder, which need not exist yet."""
    # Unlike Path.resolve, this does not raise on a loop of links.
    target = Path(os.path.realpath(folder))
    nearest = next(filter(os.path.lexists, [target, *target.parents]))
    try:
        # Permission bits do not show everything: the disk may be read-only, for example.
        tempfile.TemporaryFile(dir=nearest).close()
        for name in target.relative_to(nearest).parts:
            # Looking a name up fails in another way if it is too long.
            with suppress(FileNotFoundError):
                (nearest / name).stat()
    except OSError as error:
        raise ValueError(f"cannot write in {folder}: {error.strerror}") from error


def check_replaceable(path: PathLike, kind: str) -> None:
    """Check that an output can be written without destroying anything else.

    Call this before long work. `write_output` and `write_file` check again as they write.

    Args:
        path: The output. It may be missing, empty, or an earlier output of the same kind.
        kind: A key of `SIGNATURES`, or a kind of safetensors file such as "guard".

    Raises:
        ValueError: Something else is at the path, or the path cannot be written.
    """
    target = Path(os.path.realpath(path))
    check_writable(target.parent)
    try:
        is_empty = target.stat().st_size == 0
        if target.is_file() and (is_empty or _is_of_kind(target, kind)):
            return
    except FileNotFoundError:
        return
    except OSError as error:
        raise ValueError(f"{path}: cannot be written: {error.strerror}") from error
    raise ValueError(
        f"{path}: exists, and is not a MeetSafe {kind}, so it will not be replaced; "
        "choose another name, or remove it"
    )


def write_output(path: PathLike, kind: str, content: bytes) -> None:
    """Write a file atomically, if `check_replaceable` allows it."""
    check_replaceable(path, kind)
    write_atomically(path, content)


def write_file(
    path: PathLike, kind: str, version: int, header: Any, tensors: Mapping[str, Tensor]
) -> None:
    """Write tensors and a JSON header as a safetensors file of this kind, with a checksum."""
    text = json.dumps(header, allow_nan=False)
    copies = {name: _packed(tensor) for name, tensor in tensors.items()}
    metadata = {
        "format": f"meetsafe-{kind}",
        "format_version": str(version),
        "header": text,
        "checksum": _checksum(text, copies),
    }
    write_output(path, kind, save(copies, metadata))


def read_file(path: PathLike, kind: str, version: int) -> tuple[Any, dict[str, Tensor]]:
    """Read the header and tensors of a file of this kind, in this format or an older one."""
    if not Path(path).is_file():
        raise ValueError(f"{path}: no such file; expected a {kind} file")
    if Path(path).stat().st_size == 0:
        raise ValueError(f"{path}: the file is empty")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"meetsafe-{kind}":
                raise ValueError(f"{path}: a safetensors file, but not a MeetSafe {kind}")
            written = metadata.get("format_version", "")
            if not written.isdecimal() or int(written) > version:
                raise ValueError(
                    f"{path}: format version {written} is newer than this release reads "
                    f"({version}); upgrade meetsafe"
                )
            # Copy tensors out of the mapped file, which may be replaced while they are in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path}: cut short, or not a {kind} file: {first_line(error)}") from error
    header = metadata.get("header", "")
    if metadata.get("checksum") != _checksum(header, tensors):
        raise ValueError(f"{path}: damaged: its contents do not match its checksum")
    return json.loads(header), tensors
