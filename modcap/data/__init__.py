"""Datasets, images and the feature store."""

from modcap.data.records import CaptionDataset, Record

__all__ = ["CaptionDataset", "Record"]
