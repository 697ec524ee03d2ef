"""UniMatch V2's published recipe, written plainly: eager, full-resolution losses, per-tensor EMA, Pillow."""

import copy
import random
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from measuring import DEVICE, Phases
from PIL import Image, ImageFilter, ImageOps
from timm.layers import set_fused_attn
from torch import Tensor
from torchvision import transforms

from semiseg import IGNORE
from semiseg.batch import Batch
from semiseg.networks import DPT
from semiseg.noise import complementary_masks, cutmix


def full_resolution_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(
        F.interpolate(logits, labels.shape[-2:], mode="bilinear"), labels, ignore_index=IGNORE
    )


def train(batches: Iterable[Batch], encoder: str, classes: int, bf16: bool) -> Phases:
    """In float32 with plain attention, or under bfloat16 autocast with fused attention."""
    set_fused_attn(bf16)
    torch.backends.cudnn.benchmark = True
    student = DPT(encoder, weights=False).build(classes).to(DEVICE, memory_format=torch.contiguous_format)
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(student.parameters(), 5e-6)
    generator, phases = torch.Generator(DEVICE), Phases()

    def predict(network: DPT, images: Tensor, factors: Tensor | None = None) -> Tensor:
        encoding = network.feature_maps(((images - network.mean) / network.std).contiguous())
        logits = network.decode(encoding if factors is None else encoding.scale_channels(factors)).logits
        return F.interpolate(logits, images.shape[-2:], mode="bilinear")

    for step, (labeled, pool) in enumerate(batches):
        image, mask, weak, valid, strong, boxes = (each.to(DEVICE) for each in (*labeled[:2], *pool[:4]))
        phases.ended("data wait")
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            with torch.no_grad():
                scores = predict(teacher, weak)
                confidence, labels = scores.softmax(1).amax(1), scores.argmax(1)
            loss = F.cross_entropy(predict(student, image), mask.long(), ignore_index=IGNORE) / 2
            factors = complementary_masks(len(weak), student.backbone.embed_dim, generator).flatten(0, 1)
            views = predict(student, torch.cat([*map(cutmix, strong, boxes, strict=True)]), factors).chunk(2)
            for logits, box in zip(views, boxes, strict=True):
                counted = cutmix(valid, box)
                pixels = F.cross_entropy(logits, cutmix(labels, box), reduction="none")
                loss += (
                    (pixels * (counted & (cutmix(confidence, box) >= 0.95))).sum() / counted.sum().item() / 4
                )
        phases.ended("forward")
        optimizer.zero_grad()
        loss.backward()
        phases.ended("backward")
        optimizer.step()
        loss.item()
        decay = min(1 - 1 / (step + 1), 0.996)
        for theirs, ours in zip(student.parameters(), teacher.parameters(), strict=True):
            ours.copy_(ours * decay + theirs.detach() * (1 - decay))
        phases.ended("update")
    return phases


def pillow_views(path: Path, crop: int, strong: int) -> list[Tensor]:
    """A weak view and some strong ones: resized whole before the crop, and sent as floats."""
    image = Image.open(path).convert("RGB")
    scale = random.uniform(0.5, 2)
    image = image.resize([round(side * scale) for side in image.size], Image.Resampling.BILINEAR)
    image = ImageOps.expand(image, (0, 0, *(max(0, crop - side) for side in image.size)))
    weak = transforms.RandomHorizontalFlip()(transforms.RandomCrop(crop)(image))
    jitter = transforms.RandomApply([transforms.ColorJitter(0.5, 0.5, 0.5, 0.25)], 0.8)
    views = [weak]
    for _ in range(strong):
        view = transforms.RandomGrayscale(0.2)(jitter(weak))
        views.append(
            view.filter(ImageFilter.GaussianBlur(np.random.uniform(0.1, 2)))
            if random.random() < 0.5
            else view
        )
    return [transforms.Normalize([0.45] * 3, [0.23] * 3)(transforms.ToTensor()(view)) for view in views]
