"""The published training methods' own claims, on CamVid."""

from pathlib import Path

import torch
import torch.nn.functional as F
from bench import LABELS_ALONE, Bench, Tables
from runner import Result, scores
from tables import LAST, Runs, cell, figures, gain, markdown, plot_curves

from semiseg import IGNORE
from semiseg.datamodules import SegmentationData
from semiseg.inference.streaming import load
from semiseg.lightning_modules import RobustMutualLearning
from semiseg.runs.folder import RunFolder
from semiseg.runs.settings import read_settings

TRAINABLE = f"--config={Path(__file__).with_name('trainable.yaml')}"
LEARNERS = ("cnn", "transformer")
ON_CACHED_FEATURES = (
    "--model.network.cache_gb=30",
    "--model.cached_features={labeled_views: 120, rare_crops: 0.7, steps_per_image: 5}",
    "--model.warmup=0.25",
    "--data.unlabeled_batch_size=4",
    "--trainer.max_steps=1500",
)


@torch.no_grad()
def scores_and_rectification(run: RunFolder) -> Result:
    """Add the pixel accuracy of the last stage's labels on the validation images, rectified or not."""
    method = RobustMutualLearning.load_from_checkpoint(run.last).eval()
    data = SegmentationData(**read_settings(run.config)["data"])
    data.scan(spec=method.spec)
    result = scores(run)
    for name in LEARNERS:
        correct, pixels = {"before": 0, "after": 0}, 0
        for sample in data.catalog.val:
            image, mask = load(sample.file, method.spec).image[None], torch.from_numpy(sample.read_mask())
            before = method.stage_teachers[name](image).logits
            after = method.prototypes[name].rectify(method.teachers[name](image).features, before)
            for key, logits in (("before", before), ("after", after)):
                correct[key] += int(
                    (F.interpolate(logits, mask.shape, mode="bilinear")[0].argmax(0) == mask).sum()
                )
            pixels += int((mask != IGNORE).sum())
        result |= {f"accuracy/{name}/{key}": count / pixels for key, count in correct.items()}
    return result


def trainable_networks(bench: Bench) -> Tables:
    """Robust mutual learning against its control, and without its two parts."""

    def variant(name: str, *options: str) -> Runs:
        return bench.on_splits(f"trainable/{name}", "camvid", [TRAINABLE, *options])

    published = bench.on_splits(
        "trainable/published", "camvid", [TRAINABLE], measure=scores_and_rectification
    )
    control = variant("control", LABELS_ALONE)
    variants = {
        "As published": published,
        "No rectification": variant("unrectified", "--model.rectify=false"),
        "No rectification, direct": variant("direct", "--model.rectify=false", "--model.indirect=false"),
    }

    def tables() -> dict[str, str]:
        keys = [f"{LAST}/{name}" for name in LEARNERS]
        rows = [["Control", *(text for key in keys for text in (cell(control, key), ""))]]
        for title, runs in variants.items():
            rows.append(
                [title, *(text for key in keys for text in (cell(runs, key), gain(runs, control, key)))]
            )
        accuracies = [
            [name, *(cell(published, f"accuracy/{name}/{key}") for key in ("before", "after"))]
            for name in LEARNERS
        ]
        curves = {title: figures(runs, "curve") for title, runs in ({"Control": control} | variants).items()}
        plot = plot_curves({"Trainable networks": curves}, xlabel="step", ylabel="validation mIoU")
        plot.savefig(bench.pictures / "trainable.png")
        return {
            "trainable": markdown(["", "CNN", "Gain", "Transformer", "Gain"], rows),
            "rectification": markdown(["Pseudo-label accuracy", "Unrectified", "Rectified"], accuracies),
        }

    return tables


def ccssl(bench: Bench) -> Tables:
    """FixMatch with and without the contrastive term, on a clean pool and on one with foreign images."""

    def on_both_pools(method: str) -> list[Runs]:
        recipe = [f"--config=cpu/{method}", *ON_CACHED_FEATURES]
        return [
            bench.on_splits(f"ccssl/{method}{suffix}", "camvid", recipe, foreign=bool(suffix))
            for suffix in ("", "_foreign")
        ]

    plain, contrastive = on_both_pools("fixmatch"), on_both_pools("fixmatch_ccssl")

    def tables() -> dict[str, str]:
        rows = [
            ["FixMatch", *map(cell, plain)],
            ["FixMatch+CCSSL", *map(cell, contrastive)],
            ["Gain", *map(gain, contrastive, plain, strict=True)],
        ]
        return {"ccssl": markdown(["", "CamVid's pool", "30% foreign images"], rows)}

    return tables
