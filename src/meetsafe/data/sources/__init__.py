"""Where images come from. Each source gives raw pixels by row, without holding them all."""

from meetsafe.data.sources.arrays import ArraySource
from meetsafe.data.sources.base import Source
from meetsafe.data.sources.dispatch import single_source, sources
from meetsafe.data.sources.files import FileSource, Uploads

__all__ = ["ArraySource", "FileSource", "Source", "Uploads", "single_source", "sources"]
