"""The descriptors of a whole pool, stacked, with no room spent on absent classes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from semiseg.acquisition.summaries import of_image, summarise_predictions
from semiseg.errors import UserError

Array = Tensor | ArrayLike


@dataclass(frozen=True, eq=False)
class ClassConfusion:
    """CDAL's class confusion. `shares` [N, C] is each class's part of each image's predicted pixels.

    `rows` [R, C] has one distribution for each positive share, by image and then by class.
    """

    shares: Tensor
    rows: Tensor

    @cached_property
    def _starts(self) -> Tensor:
        counts = self.shares.count_nonzero(1)
        return counts.cumsum(0) - counts

    def mean_probabilities(self) -> Tensor:
        """Return each image's predicted distribution over the classes, [N, C]."""
        images, classes = self.shares.nonzero(as_tuple=True)
        parts = self.shares[images, classes, None] * self.rows
        return parts.new_zeros(self.shares.shape).index_add_(0, images, parts)

    def without_specks(self, min_share: float) -> ClassConfusion:
        """Take a class as absent from the images in which it has less than this share."""
        is_kept = self.shares >= min_share
        return ClassConfusion(self.shares * is_kept, self.rows[is_kept[self.shares > 0]])

    def by_class(self, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return, for each class, the positions in `images` that have it [n], and their rows [n, C]."""
        present = self.shares[images] > 0
        row_numbers = self._starts[images, None] + present.cumsum(1) - 1
        classes, positions = present.T.nonzero(as_tuple=True)
        rows = self.rows.index_select(0, row_numbers[positions, classes])
        counts = present.sum(0).tolist()
        return list(zip(positions.split(counts), rows.split(counts), strict=True))


@dataclass(frozen=True, eq=False)
class Regions:
    """REVIVAL's nodes: `vectors` [R, D], the image of each [R], and label `histograms` [R, C].

    The histogram of a region with no mask is all zeros.
    """

    vectors: Tensor
    images: Tensor
    histograms: Tensor


@dataclass(frozen=True, eq=False)
class Patches:
    """Each image's groups of like patches: mean `vectors` [N, G, D], and `areas` [N, G] that sum to 1."""

    vectors: Tensor
    areas: Tensor


@dataclass(frozen=True, eq=False)
class Descriptors:
    """What is known of `size` images, labelled ones included. Each strategy needs only some parts."""

    size: int
    embeddings: Tensor | None = None
    confusion: ClassConfusion | None = None
    entropy: Tensor | None = None
    margin: Tensor | None = None
    regions: Regions | None = None
    patches: Patches | None = None

    def __post_init__(self) -> None:
        per_image = {"embeddings": self.embeddings, "entropy": self.entropy, "margin": self.margin}
        per_image["shares"] = self.confusion.shares if self.confusion else None
        per_image["patches"] = self.patches.vectors.sum((1, 2)).float() if self.patches else None
        for name, values in per_image.items():
            if values is not None and len(values) != self.size:
                raise UserError(f"Got {name} for {len(values)} of {self.size} images. Give one per image.")
        per_row = {
            "confusion": self.confusion.rows if self.confusion else None,
            "regions": self.regions.vectors if self.regions else None,
        }
        for name, values in (per_image | per_row).items():
            if values is not None and not values.sum().isfinite():
                raise UserError(
                    f"Found NaN or infinity in the pool's {name}. If they come from a checkpoint, "
                    "its training has diverged: use an earlier one."
                )

    def __len__(self) -> int:
        return self.size

    def unlabeled(self, labeled: Sequence[int]) -> Tensor:
        """Return the indices that are not in `labeled`, ascending."""
        is_unlabeled = torch.ones(self.size, dtype=torch.bool)
        is_unlabeled[list(labeled)] = False
        return is_unlabeled.nonzero()[:, 0]

    @classmethod
    def stack(cls, images: Sequence[Mapping[str, Tensor]]) -> Self:
        """Join what there is of the results of `describe`, `group_patches` and, as "embedding", `embed`."""

        def column(key: str) -> list[Tensor]:
            values = [image[key] for image in images if key in image]
            if 0 < len(values) < len(images):
                raise UserError(f"Only {len(values)} of {len(images)} images have {key!r}. Give it for all.")
            return values

        def stacked(key: str) -> Tensor | None:
            return torch.stack(values).float() if (values := column(key)) else None

        confusion = regions = None
        if (shares := stacked("shares")) is not None:
            confusion = ClassConfusion(shares, torch.cat(column("confusion")).float())
            if column("regions"):
                regions = _stack_regions(images, classes=shares.shape[1])
        areas = stacked("areas")
        patches = None if areas is None else Patches(torch.stack(column("patches")), areas)
        return cls(
            size=len(images),
            embeddings=stacked("embedding"),
            confusion=confusion,
            entropy=stacked("entropy"),
            margin=stacked("margin"),
            regions=regions,
            patches=patches,
        )

    @classmethod
    def from_embeddings(cls, embeddings: Array) -> Self:
        """Make them from an array [N, E] of any image features."""
        embeddings = _floats(embeddings, "embeddings", "N, E")
        return cls(len(embeddings), embeddings)

    @classmethod
    def from_confusion(
        cls, confusion: Array, shares: Array | None = None, embeddings: Array | None = None
    ) -> Self:
        """Make them from an array [N, C, C] whose rows are distributions, or zeros for an absent class.

        `shares` [N, C] is each class's part of the pixels; by default the present classes share equally.
        """
        confusion = _floats(confusion, "confusion", "N, C, C")
        present = confusion.sum(2) != 0
        rows = confusion[present]
        if confusion.shape[1] != confusion.shape[2] or not _are_distributions(rows):
            raise UserError("confusion must be [N, C, C], each row all zeros or a distribution (sum 1).")
        if shares is None:
            shares = present / present.sum(1, keepdim=True).clamp_min(1)
        shares = _floats(shares, "shares", "N, C")
        if not torch.equal(shares.sign(), present.to(shares)):
            raise UserError("shares must be [N, C], positive where confusion has a row and zero elsewhere.")
        return cls(len(confusion), _embeddings(embeddings), confusion=ClassConfusion(shares, rows))

    @classmethod
    def from_probabilities(cls, maps: Iterable[Array], embeddings: Array | None = None) -> Self:
        """Make them from one softmax map [C, H, W] per image, read one at a time. Their sizes may differ."""
        summaries = []
        for index, each in enumerate(maps):
            pixels = _floats(each, f"Probability map {index}", "C, H, W").flatten(1)
            if not _are_distributions(pixels.T):
                raise UserError(f"Probability map {index} does not sum to 1 over axis 0. Apply a softmax.")
            summaries.append(of_image(summarise_predictions(pixels[None]), 0))
        return replace(cls.stack(summaries), embeddings=_embeddings(embeddings))


def _stack_regions(images: Sequence[Mapping[str, Tensor]], classes: int) -> Regions:
    vectors = [image["regions"] for image in images]
    image_of_region = torch.repeat_interleave(torch.tensor([len(each) for each in vectors]))
    histograms = torch.zeros(len(image_of_region), classes)
    has_mask = torch.tensor(["histograms" in image for image in images])
    if has_mask.any():
        known = [image["histograms"] for image in images if "histograms" in image]
        histograms[has_mask[image_of_region]] = torch.cat(known)
    return Regions(torch.cat(vectors).float(), image_of_region, histograms)


def _embeddings(array: Array | None) -> Tensor | None:
    return None if array is None else _floats(array, "embeddings", "N, E")


def _floats(array: Array, name: str, axes: str) -> Tensor:
    values = torch.as_tensor(array).detach().cpu()
    if values.ndim != len(axes.split(",")):
        raise UserError(f"{name} has shape {list(values.shape)}; it must be [{axes}].")
    return values if values.dtype == torch.float64 else values.float()


def _are_distributions(rows: Tensor) -> bool:
    # The tolerance admits softmaxes that were stored in half precision.
    return not len(rows) or bool(rows.min() >= 0 and (rows.sum(1) - 1).abs().max() < 0.02)
