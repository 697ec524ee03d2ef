"""What to do next with a run, from its scores and its review."""

from collections.abc import Iterator
from typing import NamedTuple

from semiseg.errors import first_few
from semiseg.io.shell import shell_line
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.runs.results import Run
from semiseg.runs.review import Review
from semiseg.runs.settings import read_settings

WIDE_INTERVAL = 0.1
FEW_IMAGES = 3
STILL_RISING = 0.01
"""In validation mIoU, over the last two validations."""
BUDGET = 20


class Advice(NamedTuple):
    """A step, with the command that takes it if there is one."""

    text: str
    command: str = ""


def next_steps(run: Run, top: RunFolder, review: Review | None, gain: float | None) -> Iterator[Advice]:
    """Yield what would help, the most urgent first.

    Args:
        run: The fit that the report is about.
        top: Its folder, or that of the rounds that it is one of.
        review: Its review, if one could be made.
        gain: Its mIoU less its control's, if it has one.
    """
    folder, metrics, is_round = run.folder, run.metrics, top.rounds_config.exists()
    is_student = folder.teacher_labels.exists()
    if not metrics.get("finished"):
        yield Advice("This run has not finished. Run the command that began it again, to resume.")
        return
    if review and review.suspects:
        yield Advice("Look through the suspect labels above. Correct those that are wrong, and train again.")
    if "val/miou" not in metrics and "test/miou" not in metrics:
        yield Advice("Label more images, so that some can be held out to score the model.")
    elif review and review.interval and review.interval[1] - review.interval[0] > WIDE_INTERVAL:
        yield Advice("The score is too uncertain to show small gains. Label more images to score on.")
    if (
        scarce := [each.name for each in review.classes if each.training_images < FEW_IMAGES]
        if review
        else []
    ):
        yield Advice(
            f"Label images that show {first_few(scarce)}: fewer than {FEW_IMAGES} training images do."
        )
    if gain is not None and gain < 0:
        yield Advice(f"The labels alone scored higher here. That model is {folder.control.best}.")
    if _is_still_rising(folder):
        yield Advice(
            f"Validation was still rising at the end. Train in a new --run_dir with --trainer.max_steps "
            f"{2 * metrics['steps']}."
        )
    if metrics.get("images/unlabeled") and not is_student:
        yield _more_labels(run, top)
    if gain is None and uses_unlabeled(run) and not is_round and not is_student:
        yield _with("See whether the unlabelled images help.", "fit", "--config", folder.config, "--control")
    if not is_student:
        student = top.path.with_name(f"{top.path.name}_student")
        yield _with(
            "If it is good enough but too slow, train a small student.",
            *("distill", "--ckpt_path", folder.best, "--run_dir", student),
        )
    yield _with(
        "If it is good enough, export it.",
        *("export", "--ckpt_path", folder.best, "--output", folder.best.with_suffix(".onnx")),
    )


def uses_unlabeled(run: Run) -> bool:
    """Tell whether a fit learnt from unlabelled images. Release 0.1.0 did not count them."""
    return bool(run.metrics.get("images/unlabeled_used", run.metrics.get("images/unlabeled")))


def _is_still_rising(folder: RunFolder) -> bool:
    curve = [miou for _, miou in sorted(folder.history().get("val/miou", {}).items())]
    return len(curve) >= 3 and curve[-1] == max(curve) and curve[-1] - curve[-3] > STILL_RISING


def _more_labels(run: Run, top: RunFolder) -> Advice:
    folder = run.folder
    if top.rounds_config.exists():
        rounds = max(read_settings(top.rounds_config)["rounds"], len(top.rounds()) + 1)
        words = ["--config", top.rounds_config, "--run_dir", top, "--rounds", rounds]
        return _with("For a better model, go on with another round of labels.", "rounds", *words)
    if folder.points.exists() and run.settings.get("labels_from"):
        words = ["--data.root", Pool.load(folder).root, "--run_dir", run.settings["labels_from"]]
        return _with("For a better model, answer more points.", "label", *words)
    words = ["--ckpt_path", folder.best, "--run_dir", folder, "--budget", BUDGET, "--format", "cvat"]
    return _with("For a better model, label the images that it chooses.", "select", *words)


def _with(text: str, *words: object) -> Advice:
    return Advice(text, shell_line(["semiseg", *words]))
