"""Annotation tools' files: reading their exports, and packing a query for them."""

from semiseg.labeling.annotations import AnnotatedImage, Export
from semiseg.labeling.pack import pack_query
from semiseg.labeling.reader import read_export

__all__ = ["AnnotatedImage", "Export", "pack_query", "read_export"]
