"""The GPU default against UniMatch V2, on CamVid with 23 labels.

    python benchmarks/against_unimatch.py CAMVID

Both have the same Transformer, batch and crop. A short run of each, alone on the GPU, measures its speed.
That sets the steps that fill the same time, and the six runs then share the GPU. The same command resumes.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
from runner import Result, Runner
from tables import Runs, cell, figures, gain, markdown

from semiseg.datasets.scenes import write_scenes
from semiseg.runs.folder import RunFolder

NETWORKS = {"unimatch_v2": ["network"], "default": ["cnn", "transformer"]}
SPLITS = (0, 1, 2)
TIMED_STEPS = 100


def fit_words(options: argparse.Namespace, config: str, split: int, steps: int) -> list[str]:
    words = ["fit", f"--config={config}", f"--data.root={options.camvid}", f"--trainer.max_steps={steps}"]
    words += ["--data.batch_size=4", "--data.unlabeled_batch_size=4", "--trainer.enable_progress_bar=false"]
    if options.rehearsal:
        for network in NETWORKS[config]:
            encoder = "test_resnet" if network == "cnn" else "test_vit"
            words += [f"--model.{network}.encoder={encoder}", f"--model.{network}.weights=false"]
        return [*words, "--data.crop_size=64", "--data.working_size=64", f"--seed_everything={split}"]
    lists = {kind: f"23/seed{split}/{kind}" for kind in ("labeled", "unlabeled")}
    lists |= {"val": "val", "test": "test"}
    return [*words, *(f"--data.{kind}={options.camvid}/splits/{name}.txt" for kind, name in lists.items())]


def seconds_per_step(run: RunFolder) -> Result:
    """Average the warm-up's steps and the later ones. Medians leave out each phase's slow first steps."""
    history = run.history()
    with_pool = {step for key in history if key.startswith("loss/unlabeled") for step in history[key]}
    phases: dict[bool, list[float]] = {}
    for step, rate in history["speed/images_per_second"].items():
        phases.setdefault(step in with_pool, []).append((8 if step in with_pool else 4) / rate)
    seconds = [statistics.median(phase) for phase in phases.values() for _ in phase]
    return {"step_seconds": statistics.fmean(seconds)}


def share_to_reach(runs: Runs, miou: float) -> str:
    """Return the share of the steps after which the mean validation curve first reaches a score."""
    curve = np.mean(figures(runs, "curve"), axis=0)
    reached = [step for step, score in curve if score >= miou - 1e-9]
    return f"{reached[0] / curve[-1][0]:.0%}" if reached else "not reached"


def compare(options: argparse.Namespace, runner: Runner) -> str:
    steps, runs = {}, {}
    for config in NETWORKS:
        words = fit_words(options, config, split=0, steps=20 if options.rehearsal else TIMED_STEPS)
        words += ["--trainer.log_every_n_steps=2", "--trainer.val_check_interval=1.0"]
        words += ["--trainer.limit_val_batches=2", "--trainer.limit_test_batches=2"]
        timed = runner.run(f"gpu/timed/{config}", words, alone=True, measure=seconds_per_step)
        steps[config] = 10 * max(1, round(options.seconds / timed["step_seconds"] / 10))
    for config in NETWORKS:
        runs[config] = [
            runner.later(
                runner.run,
                f"gpu/{config}_{split}",
                [*fit_words(options, config, split, steps[config]), "--trainer.val_check_interval=0.1"],
            )
            for split in SPLITS
        ]
    theirs = runs["unimatch_v2"]
    final = float(np.mean(figures(theirs, "curve"), axis=0)[-1][1])
    rows = [
        [f"`{config}`", f"{steps[config]:,}", cell(ours), gain(ours, theirs), share_to_reach(ours, final)]
        for config, ours in runs.items()
    ]
    return markdown(["Config", "Steps", "Test mIoU", "Gain", "Time to UniMatch V2's final validation"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("camvid", type=Path, nargs="?")
    parser.add_argument("--rehearsal", action="store_true", help="Use tiny networks on generated scenes.")
    parser.add_argument("--seconds", type=float, default=60, help="Each run's time for training.")
    parser.add_argument("--runs", type=Path, default=Path("runs/against_unimatch"))
    parser.add_argument("--record", type=Path, help="The runs' figures. By default in the folder --runs.")
    options = parser.parse_args()
    if options.rehearsal:
        options.camvid, options.seconds = options.runs / "scenes", 0.01
        if not options.camvid.exists():
            write_scenes(options.camvid, labeled=4, unlabeled=8, val=2, test=2)
    elif not options.camvid:
        parser.error("Give CamVid's folder, or --rehearsal.")
    options.camvid = options.camvid.resolve()
    record = options.record or options.runs / "record.jsonl"
    runner = Runner(options.runs.resolve(), record, jobs=len(NETWORKS) * len(SPLITS), accelerator="auto")
    try:
        print(compare(options, runner))
    finally:
        runner.stop()


if __name__ == "__main__":
    main()
