"""For each command: print its result, and say what to run next."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from semiseg.console import tables
from semiseg.datasets.names import IGNORE_LABEL
from semiseg.errors import first_few
from semiseg.io.files import JsonObject
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.runs.settings import read_settings

if TYPE_CHECKING:
    from semiseg.acquisition.query import QueryResult
    from semiseg.workflows.check import CheckResult
    from semiseg.workflows.distill import DistillResult
    from semiseg.workflows.import_labels import ImportResult
    from semiseg.workflows.label import LabelResult
    from semiseg.workflows.predict import PredictResult
    from semiseg.workflows.rounds import RoundsResult
    from semiseg.workflows.training_run import FitResult


@dataclass
class Call:
    """A command as the user gave it."""

    words: list[str]
    """The command and its options."""
    settings: JsonObject
    as_json: bool = False


@dataclass
class Outcome:
    """How a command ends."""

    advice: str
    """What the next step is for."""
    next_step: list[object]
    """Its command and options."""
    failed: bool = False
    is_for_python: bool = False
    """Whether the next step is arguments for Python, and not for semiseg."""


def take_json_flag(options: list[str]) -> tuple[list[str], bool]:
    """Take `--json` out of `check`'s options, since it concerns only the printing."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--json", nargs="?", const="true", type=str.lower, choices=["true", "false"])
    parsed, others = parser.parse_known_args(options)
    return others, parsed.json == "true"


def print_failed_check(error: Exception) -> None:
    """Print the JSON of a check that could not even begin."""
    from semiseg.workflows.check import CheckResult

    print(json.dumps(asdict(CheckResult(problems=[str(error)], errors=[str(error)])), indent=1))


def after_check(result: CheckResult, call: Call) -> Outcome:
    """Print the counts and problems. Next comes training or, without labels, making some."""
    if call.as_json:
        print(json.dumps(asdict(result), indent=1))
    else:
        print(
            f"{result.labeled} labelled images ({result.train} training, {result.val} validation, "
            f"{result.test} test) and {result.unlabeled} unlabelled."
        )
        tables.print_pixels(result.pixels, result.hidden)
        for reason, paths in result.unused.items():
            print(f"Not used: {len(paths)} {reason}: {first_few(paths)}")
        if result.pictures:
            print(f"Drew {len(result.pictures)} pictures of the labels in {call.settings['pictures']}.")
        for position, problem in enumerate(result.problems):
            print(f"{'Error' if position < len(result.errors) else 'Warning'}: {problem}")
        if not result.problems:
            print("No problems found.")
    if result.errors:
        return Outcome("The data has errors. Correct them, and check again", list(call.words), failed=True)
    own_flags = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    own_flags.add_argument("--pictures")
    _, data_flags = own_flags.parse_known_args(call.words[1:])
    run_dir = _unused(Path("runs", Path(call.settings["data"]["root"]).expanduser().resolve().stem))
    if result.train:
        return Outcome("train a model", ["fit", *data_flags, "--run_dir", run_dir])
    return Outcome("make the first labels, by clicks", ["label", *data_flags, "--run_dir", run_dir])


def after_label(result: LabelResult, call: Call) -> Outcome:
    """Next comes training on the points."""
    if len(result.counts.keys() - {IGNORE_LABEL}) < 2:
        return Outcome("go on, since a model needs answers of two classes", list(call.words))
    return Outcome("train the full model", _fit_on_labels_of(RunFolder(result.run_dir)))


def after_fit(result: FitResult, call: Call) -> Outcome:
    """Print the scores, and the gains over a control."""
    tables.print_scores(result.metrics)
    control = result.control
    if control and control.finished:
        tables.print_gains(result.metrics, control.metrics)
    print(f"The model is {result.checkpoint}.")
    if not result.finished or (control and not control.finished):
        return Outcome("resume", list(call.words))
    if result.query and result.query.export:
        return after_select(result.query, call)
    return _report(result.run_dir)


def after_select(result: QueryResult, call: Call) -> Outcome:
    """Next comes labelling, and then importing or training."""
    if result.export:
        return Outcome("once they are labelled", ["import", result.export, "--run_dir", result.run_dir])
    advice = "once their masks lie with the others" if result.images else "train on all the labels"
    return Outcome(advice, _fit_on_labels_of(RunFolder(result.run_dir)))


def after_import(result: ImportResult, call: Call) -> Outcome:
    """Next comes the next round, or a fit on the new labels."""
    run, root = RunFolder(call.settings["run_dir"]), call.settings.get("root")
    moved = ["--data.root", root] if root else []
    if not run.rounds_config.exists():
        return Outcome("train on them", [*_fit_on_labels_of(run), *moved])
    queried = sum(each.query.exists() for each in run.rounds().values())
    one_more = ["--rounds", queried + 1] if queried >= read_settings(run.rounds_config)["rounds"] else []
    return Outcome(
        "run the next round", ["rounds", "--config", run.rounds_config, "--run_dir", run, *one_more, *moved]
    )


def after_rounds(result: RoundsResult, call: Call) -> Outcome:
    """Print mIoU against labels."""
    tables.print_rounds({fit.run_dir.name: fit.metrics for fit in result.fits})
    if result.fits:
        print(f"The latest model is {result.fits[-1].checkpoint}.")
    if result.status == "out of time":
        return Outcome("resume", list(call.words))
    if result.status != "waiting for labels":
        return _report(result.run_dir)
    if result.query and result.query.export:
        return after_select(result.query, call)
    return Outcome("once their masks lie with the others", list(call.words))


def after_scoring(scores: JsonObject, call: Call) -> Outcome:
    """Print the scores."""
    tables.print_scores(scores)
    return _export(call)


def after_predict(result: PredictResult, call: Call) -> Outcome:
    """Fail if an image got no mask."""
    if result.skipped:
        advice = (
            f"{len(result.skipped)} images got no mask, such as {result.skipped[0]}. Replace or remove them"
        )
        return Outcome(f"{advice}, and predict again", list(call.words), failed=True)
    return _export(call)


def after_distill(result: DistillResult, call: Call) -> Outcome:
    """Print both models' accuracy, speed and size."""
    if not result.student.finished:
        return Outcome("resume", list(call.words))
    tables.print_comparison(result.comparison)
    checkpoint = result.student.checkpoint
    return Outcome(
        "export the student",
        ["export", "--ckpt_path", checkpoint, "--output", _unused(checkpoint.with_suffix(".onnx"))],
    )


def after_export(path: Path, call: Call) -> Outcome:
    """Next comes loading the file as a program would."""
    program = (
        "import sys, onnxruntime; "
        "print(onnxruntime.InferenceSession(sys.argv[1]).get_modelmeta().custom_metadata_map)"
    )
    return Outcome("load it in ONNX Runtime, and see its classes", ["-c", program, path], is_for_python=True)


def after_report(page: Path, call: Call) -> Outcome:
    """Next comes reading the page."""
    return Outcome("open it", ["-m", "webbrowser", page.resolve().as_uri()], is_for_python=True)


OUTCOMES: dict[str, Callable[..., Outcome]] = {
    "check": after_check,
    "label": after_label,
    "fit": after_fit,
    "select": after_select,
    "import": after_import,
    "rounds": after_rounds,
    "report": after_report,
    "validate": after_scoring,
    "test": after_scoring,
    "predict": after_predict,
    "distill": after_distill,
    "export": after_export,
}


def _report(run_dir: Path) -> Outcome:
    return Outcome("see where it fails, and what to do next", ["report", run_dir])


def _export(call: Call) -> Outcome:
    checkpoint = Path(call.settings["ckpt_path"]).expanduser()
    network = ["--network", call.settings["network"]] if "network" in call.settings else []
    output = _unused(checkpoint.with_suffix(".onnx"))
    return Outcome("export the model", ["export", "--ckpt_path", checkpoint, "--output", output, *network])


def _fit_on_labels_of(run: RunFolder) -> list[object]:
    """Train as the run did, if it trained, and on the data that it chose from."""
    configs = [word for path in (run.config, run.data_config) if path.exists() for word in ("--config", path)]
    if not configs:
        configs = ["--data.root", Pool.load(run).root or "."]
    return ["fit", *configs, "--labels_from", run, "--run_dir", run.next_fit()]


def _unused(path: Path) -> Path:
    """Return `path`, or else the first of `path_2`, `path_3` and so on that does not exist."""
    suffix = "" if path.is_dir() else path.suffix
    stem = path.name.removesuffix(suffix)
    numbered = (path.with_name(f"{stem}_{number}{suffix}") for number in count(2))
    return next(each for each in numbered if not each.exists()) if path.exists() else path
