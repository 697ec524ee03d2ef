"""Annotation tools' files: reading their exports, and packing a query for them."""

from semiseg.datamodules.annotations.export import AnnotatedImage, Export
from semiseg.datamodules.annotations.pack import pack_query
from semiseg.datamodules.annotations.reader import read_export

__all__ = ["AnnotatedImage", "Export", "pack_query", "read_export"]
