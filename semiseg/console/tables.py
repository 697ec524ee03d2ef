"""Results as tables."""

from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from semiseg.io.files import JsonObject
from semiseg.runs.results import comparable_val_miou


def print_pixels(pixels: Mapping[str, int], hidden: Mapping[str, float]) -> None:
    """Print each class's pixels, their share and, if shapes overlap, how much of it other classes hide."""
    total = max(1, sum(pixels.values()))
    rows = [[name, f"{count:,}", f"{count / total:.2%}"] for name, count in pixels.items()]
    header = ["Class", "Pixels", "Share"]
    if any(hidden.values()):
        header.append("Hidden")
        rows = [[*row, f"{hidden[row[0]]:.1%}" if row[0] in hidden else "-"] for row in rows]
    _print_table(header, rows)


def print_scores(scores: JsonObject) -> None:
    """Print each class's IoU and each mIoU, on the sets that were scored."""
    splits = [split for split in ("val", "test") if f"{split}/miou" in scores]
    if splits:
        rows = [
            [title, *(_score(scores.get(f"{split}/{key}")) for split in splits)]
            for key, title in _row_titles(scores, splits[-1]).items()
        ]
        _print_table(["Class", *(f"{split} IoU" for split in splits)], rows)
    if "val/miou_low" in scores:
        low, high = scores["val/miou_low"], scores["val/miou_high"]
        print(f"Validation is on a few random points, so its mIoU could well be {low:.2f} to {high:.2f}.")


def print_gains(run: JsonObject, control: JsonObject) -> None:
    """Print what the unlabelled images changed, on the test set or else the validation set."""
    split = "test" if "test/miou" in run else "val"
    rows = []
    for key, title in _row_titles(run, split).items():
        before, after = control.get(f"{split}/{key}"), run[f"{split}/{key}"]
        if before is not None and after is not None:
            rows.append([title, _score(before), _score(after), f"{after - before:+.4f}"])
    _print_table([f"{split} IoU", "labels alone", "with unlabelled", "gain"], rows)


def print_comparison(models: Mapping[str, JsonObject]) -> None:
    """Print a teacher's and its student's mIoU, time for an image, and size."""
    rows = [
        [name, _score(each["miou"]), f"{1000 * each['seconds']:.0f}", f"{each['megabytes']:.1f}"]
        for name, each in models.items()
    ]
    _print_table(["Model", f"{models['student']['split'] or 'no'} mIoU", "ms an image", "MB"], rows)


def print_rounds(rounds: Mapping[str, JsonObject]) -> None:
    """Print each round's number of labels and mIoU."""
    rows = [
        [
            name,
            str(metrics["images/labeled"]),
            _score(comparable_val_miou(metrics)),
            _score(metrics.get("test/miou")),
        ]
        for name, metrics in rounds.items()
    ]
    _print_table(["Round", "Labels", "val mIoU", "test mIoU"], rows)


def _row_titles(scores: JsonObject, split: str) -> dict[str, str]:
    """Return the title of each class's and each teacher's figure, by its key without the split."""
    keys = [key.removeprefix(f"{split}/") for key in scores if key.startswith(f"{split}/")]
    classes = {key: key.removeprefix("iou/") for key in keys if key.startswith("iou/")}
    means = {key: "mIoU" for key in keys if key == "miou"}
    teachers = {key: f"mIoU of {key.removeprefix('miou/')}" for key in keys if key.startswith("miou/")}
    return classes | means | teachers


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(header[0], *(Column(title, justify="right") for title in header[1:]))
    for row in rows:
        table.add_row(*(Text(cell) for cell in row))  # As Text, brackets in a class's name are no markup.
    if table.rows:
        Console().print(table)
