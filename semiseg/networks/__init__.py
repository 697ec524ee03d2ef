"""Segmentation networks."""

from semiseg.networks.base import Network
from semiseg.networks.deeplab_v2 import DeepLabV2
from semiseg.networks.dpt import DPT
from semiseg.networks.encoding import Encoding, Output
from semiseg.networks.guided_vit import GuidedViT
from semiseg.networks.light_cnn import LightCNN
from semiseg.networks.light_vit import LightViT
from semiseg.networks.setr import SETR
from semiseg.networks.smp import Smp

__all__ = [
    "DPT",
    "SETR",
    "DeepLabV2",
    "Encoding",
    "GuidedViT",
    "LightCNN",
    "LightViT",
    "Network",
    "Output",
    "Smp",
]
