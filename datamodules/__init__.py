"""What feeds a Trainer: the DataModule, its batches and their augmentation."""

from semiseg.datamodules.module import SegmentationData

__all__ = ["SegmentationData"]
