"""Segmentation of an image into regions, from the strengths of an edge model."""

from cenn.regions.hierarchy import Hierarchy
from cenn.regions.segmentation import build_hierarchy, segment_image

__all__ = ["Hierarchy", "build_hierarchy", "segment_image"]
