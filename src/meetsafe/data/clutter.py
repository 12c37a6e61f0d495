"""Recognising, by their content, files that are certainly not images."""

import codecs
import re
import warnings
import zlib
from pathlib import Path

from PIL import Image

from meetsafe.data.opening import binary_stream

HEAD_BYTES = 65536
KNOWN_BINARY = re.compile(
    rb"\x00\x00\x00\x01Bud1"  # .DS_Store
    rb"|\x00\x05\x16\x07"  # AppleDouble
    rb"|bplist0"  # macOS property lists
    rb"|\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # Thumbs.db and older Office files
    rb"|PK\x03\x04.*(\[Content_Types\]\.xml|xl/workbook|vnd\.oasis\.opendocument\.(spread|text))"
    rb"|(DIRC|PACK|RIDX|\xfftOc)\x00\x00\x00|(CGPH|MIDX)\x01|BITM\x00"  # git's indexes and packs
    rb"|SQLite format 3\x00|PAR1\x15|b0VIM "
    rb"|..\r\n[\x00-\x03]\x00\x00\x00"  # Python bytecode
    rb'|.{4}\x00{4}\{"',  # safetensors
    re.DOTALL,
)
GIT_OBJECT = re.compile(rb"(blob|tree|commit|tag) \d+\x00")
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
# Netpbm, XPM, XBM, PostScript, PDF, Radiance, ImageMagick's text form, and data URLs.
TEXT_IMAGE = re.compile(
    r"\s*(P[1-7Ff]\s+(#|\d+\s+\d|WIDTH)|/\* XPM|! XPM|%!|%PDF|#\?R|# ImageMagick|data:image/)"
    r"|(?s:.*?)#define \S{0,99}width\s+\d+\s+#define \S{0,99}height\s"
)
XML_COMMENT = re.compile(r"<!--.*?(-->|\Z)", re.DOTALL)
XML_ROOT = re.compile(r"<(!ENTITY|[\w:.-]+)")


def is_clutter(file: Path | bytes) -> bool:
    """Whether the file is empty, plain text, or of a known kind that is no image."""
    try:
        with binary_stream(file) as stream:
            head = stream.read(HEAD_BYTES)
    except OSError:
        return False
    known = KNOWN_BINARY.match(head) or _is_git_object(head) or _is_plain_text(head)
    # Some image formats have no signature, so a file can start like one thing and be another.
    return bool(known) and not _pillow_opens(file)


def _is_git_object(head: bytes) -> bool:
    try:
        return bool(GIT_OBJECT.match(zlib.decompressobj().decompress(head, 32)))
    except zlib.error:
        return False


def _is_plain_text(head: bytes) -> bool:
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    if CONTROL_CHARACTER.search(text) or TEXT_IMAGE.match(text):
        return False
    if not text.lstrip().startswith("<"):
        return True
    root = XML_ROOT.search(XML_COMMENT.sub("", text))
    if root is None:
        return len(head) < HEAD_BYTES
    return not root[1].lower().endswith(("svg", "!entity"))


def _pillow_opens(file: Path | bytes) -> bool:
    """Whether any of Pillow's formats accepts the header. No pixels are decoded."""
    try:
        with warnings.catch_warnings(action="ignore"), binary_stream(file) as stream:
            Image.open(stream).close()
    except Exception as error:  # Text that starts as some format does can raise anything.
        return isinstance(error, Image.DecompressionBombError)
    return True
