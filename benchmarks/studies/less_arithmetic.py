"""Whether UniMatch V2 keeps its accuracy in a third of the time, when its steps do less arithmetic."""

from bench import Bench, Tables
from tables import cell, gain, markdown

UNIMATCH = ("--config=cpu/unimatch_v2", "--data.crop_size=224")
AS_PUBLISHED = ("--trainer.precision=32",)
LESS = ("--model.network.frozen_blocks=8", "--model.warmup=0.4")
# By the rates of speed.py, two cores take over an hour for the first row, and a third of that for each other.
RECIPES = {
    "published": ("As published, in float32", 1900, AS_PUBLISHED),
    "shorter": ("The same, with fewer steps", 630, AS_PUBLISHED),
    "frozen": ("8 frozen blocks, and the first 40% of the steps on labels alone", 1400, LESS),
    "balanced": (
        "The same, with class weights and Dice",
        1400,
        (*LESS, "--model.labeled_loss={balance: 0.3, dice: 1}"),
    ),
}
VALIDATION = "val/miou_last"


def less_arithmetic(bench: Bench) -> Tables:
    """UniMatch V2 on CamVid."""
    runs = {
        name: bench.on_splits(
            f"less_arithmetic/{name}", "camvid", [*UNIMATCH, f"--trainer.max_steps={steps}", *options]
        )
        for name, (_, steps, options) in RECIPES.items()
    }

    def tables() -> dict[str, str]:
        rows = [
            [
                title,
                f"{steps:,}",
                cell(runs[name], VALIDATION),
                gain(runs[name], runs["published"], VALIDATION),
                cell(runs[name]),
            ]
            for name, (title, steps, _) in RECIPES.items()
        ]
        header = ["UniMatch V2", "Steps", "Validation mIoU", "Gain", "Test mIoU"]
        return {"less_arithmetic": markdown(header, rows)}

    return tables
