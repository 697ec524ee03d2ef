"""The datasets of the accuracy benchmark, and how a study trains and selects on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner import Measure, Result, Runner, scores
from tables import Runs

from semiseg.io.files import write_text

Tables = Callable[[], dict[str, str]]
"""Waits for a study's runs, draws its pictures, and returns its tables by name."""
SPLITS = (0, 1, 2)
LABELS = {"camvid": 23, "steel": 24, "wbc": 8, "magnetic_tile": 32}
TITLES = ("CamVid, 23 labels", "Steel, 24", "Blood cells, 8", "Magnetic tiles, 32")
FOREIGN_SHARE = 0.3
# All runs share one feature cache, which must hold them all.
DEFAULT = ("--config=cpu/default", "--model.transformer.cache_gb=30", "--model.cnn.cache_gb=30")
ONE_NETWORK = (*DEFAULT[:2], "--model.cnn=null")
NO_PROGRESS_BAR = "--trainer.enable_progress_bar=false"
LABELS_ALONE = "--model.unlabeled_weight=0"


def image_of(line: str) -> str:
    return line.split("\t" if "\t" in line else None)[0]


@dataclass
class Bench:
    data: Path
    runner: Runner
    pictures: Path

    def lines(self, dataset: str, name: str) -> list[str]:
        return (self.data / dataset / f"splits/{name}.txt").read_text().splitlines()

    def split(self, dataset: str, split: int) -> list[str]:
        return self.lines(dataset, f"{LABELS[dataset]}/seed{split}/labeled")

    def data_options(
        self, name: str, dataset: str, labeled: Sequence[str], foreign: bool = False
    ) -> list[str]:
        """The other training images are the pool, which is listed without its masks."""
        has_label = set(map(image_of, labeled))
        pool = [image for image in map(image_of, self.lines(dataset, "train")) if image not in has_label]
        if foreign:
            pool += self._foreign_images(dataset, round(len(pool) * FOREIGN_SHARE / (1 - FOREIGN_SHARE)))
        sets = {"labeled": labeled, "unlabeled": pool}
        sets |= {kind: self.lines(dataset, kind) for kind in ("val", "test")}
        options = [f"--data.root={self.data / dataset}"]
        for kind, lines in sets.items():
            path = self.runner.folder / f"lists/{name}/{kind}.txt"
            write_text(path, "".join(f"{line}\n" for line in lines))
            options.append(f"--data.{kind}={path}")
        return [*options, "--data.mask_values=[0,128,255]"] if dataset == "wbc" else options

    def fit(
        self,
        name: str,
        dataset: str,
        labeled: Sequence[str],
        recipe: Sequence[str],
        foreign: bool = False,
        alone: bool = False,
        measure: Measure = scores,
    ) -> Result:
        words = self.fit_words(name, dataset, labeled, recipe, foreign)
        return self.runner.run(name, words, alone=alone, measure=measure)

    def fit_words(
        self, name: str, dataset: str, labeled: Sequence[str], recipe: Sequence[str], foreign: bool = False
    ) -> list[str]:
        return ["fit", *recipe, *self.data_options(name, dataset, labeled, foreign), NO_PROGRESS_BAR]

    def on_splits(
        self,
        name: str,
        dataset: str,
        recipe: Sequence[str],
        splits: Sequence[int] = SPLITS,
        foreign: bool = False,
        measure: Measure = scores,
    ) -> Runs:
        """Queue a recipe on each split's random labels."""

        def fit(split: int) -> Result:
            labeled = self.split(dataset, split)
            return self.fit(f"{name}/{dataset}_{split}", dataset, labeled, recipe, foreign, measure=measure)

        return [self.runner.later(fit, split) for split in splits]

    def labels_of(self, dataset: str, picks: Sequence[str]) -> list[str]:
        """Answer a query from the dataset's masks."""
        return [line for line in self.lines(dataset, "train") if image_of(line) in picks]

    def _foreign_images(self, dataset: str, count: int) -> list[str]:
        others = [other for other in LABELS if other != dataset]
        images = [f"../{other}/{image_of(line)}" for other in others for line in self.lines(other, "train")]
        return [images[index * len(images) // count] for index in range(count)]
