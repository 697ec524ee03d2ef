"""The GPU default against UniMatch V2, on CamVid with 23 labels.

    python benchmarks/against_unimatch.py CAMVID

Both have the same Transformer, batch and crop. A short run of each measures its speed, which sets the steps
that fill the same time. The same command resumes.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from tables import markdown, mean_and_spread

import semiseg
from semiseg.datasets.scenes import write_scenes
from semiseg.runs.folder import RunFolder

NETWORKS = {"unimatch_v2": ["network"], "default": ["cnn", "transformer"]}
SIZES = {"batch_size": 8, "unlabeled_batch_size": 4, "crop_size": 518, "working_size": 700}
TINY_SIZES = {"batch_size": 2, "unlabeled_batch_size": 2, "crop_size": 64, "working_size": 64}
TIMED_STEPS = 60


def fit(options: argparse.Namespace, config: str, split: int, name: str, **trainer: Any) -> RunFolder:
    lists = {kind: f"splits/23/seed{split}/{kind}.txt" for kind in ("labeled", "unlabeled")}
    lists |= {kind: f"splits/{kind}.txt" for kind in ("val", "test")}
    data, model = {"root": str(options.camvid), **lists, **SIZES}, {}
    if options.rehearsal:
        data = {"root": str(options.camvid), **TINY_SIZES}
        for network in NETWORKS[config]:
            model[network] = {"encoder": "test_resnet" if network == "cnn" else "test_vit", "weights": False}
    folder = RunFolder(options.runs / f"{config}_{name}")
    trainer |= {"devices": 1, "enable_progress_bar": False}
    semiseg.fit(config, data=data, model=model, trainer=trainer, run_dir=folder.path)
    return folder


def steps_in_the_time(options: argparse.Namespace, config: str) -> int:
    trainer = {"max_steps": TIMED_STEPS, "log_every_n_steps": 2, "val_check_interval": 1.0}
    history = fit(options, config, 0, "timed", **trainer).history()
    seconds = {True: [], False: []}
    for step, rate in history["speed/images_per_second"].items():
        sizes = TINY_SIZES if options.rehearsal else SIZES
        is_mutual = any(step in values for key, values in history.items() if key.startswith("loss/unlabeled"))
        seconds[is_mutual].append((sizes["batch_size"] + is_mutual * sizes["unlabeled_batch_size"]) / rate)
    # The warm-up's steps are quicker. Medians leave out each phase's slow first steps.
    total = sum(len(phase) * statistics.median(phase) for phase in seconds.values() if phase)
    return max(4, round(options.seconds / total * len(history["speed/images_per_second"])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("camvid", type=Path, nargs="?")
    parser.add_argument("--rehearsal", action="store_true", help="Use tiny networks on generated scenes.")
    parser.add_argument("--seconds", type=float, default=60, help="Each run's time for training.")
    parser.add_argument("--runs", type=Path, default=Path("runs/against_unimatch"))
    options = parser.parse_args()
    if options.rehearsal:
        options.camvid, options.seconds = options.runs / "scenes", 1
        if not options.camvid.exists():
            write_scenes(options.camvid, labeled=4, unlabeled=8, val=2, test=2)
    elif not options.camvid:
        parser.error("Give CamVid's folder, or --rehearsal.")
    steps = {config: steps_in_the_time(options, config) for config in NETWORKS}
    scores: dict[str, list[float]] = {config: [] for config in NETWORKS}
    for split in range(3):
        for config in NETWORKS:
            run = fit(options, config, split, str(split), max_steps=steps[config], val_check_interval=0.25)
            scores[config].append(run.read_metrics()["test/miou_last"])
        rows = [[config, str(steps[config]), mean_and_spread(scores[config])] for config in NETWORKS]
        print(markdown(["Config", "Steps", f"Test mIoU over {split + 1} splits"], rows), flush=True)


if __name__ == "__main__":
    main()
