"""Whether UniMatch V2 keeps its accuracy when its steps do less arithmetic."""

from bench import Bench, Tables
from tables import cell, gain, markdown

# Two cores take an hour for these steps of the published recipe.
UNIMATCH = ("--config=cpu/unimatch_v2", "--data.crop_size=224", "--trainer.max_steps=1900")
LESS = ("--model.network.frozen_blocks=8", "--model.warmup=0.4")
RECIPES = {
    "published": ("As published, in float32", ("--trainer.precision=32",)),
    "frozen": ("8 frozen blocks, and the first 40% of the steps on labels alone", LESS),
    "balanced": (
        "The same, with class weights and Dice",
        (*LESS, "--model.labeled_loss={balance: 0.3, dice: 1}"),
    ),
}
VALIDATION = "val/miou_last"


def less_arithmetic(bench: Bench) -> Tables:
    """UniMatch V2 on CamVid, at equal steps."""
    runs = {
        name: bench.on_splits(f"less_arithmetic/{name}", "camvid", [*UNIMATCH, *options])
        for name, (_, options) in RECIPES.items()
    }

    def tables() -> dict[str, str]:
        rows = [
            [
                title,
                cell(runs[name], VALIDATION),
                gain(runs[name], runs["published"], VALIDATION),
                cell(runs[name]),
            ]
            for name, (title, _) in RECIPES.items()
        ]
        return {"less_arithmetic": markdown(["UniMatch V2", "Validation mIoU", "Gain", "Test mIoU"], rows)}

    return tables
