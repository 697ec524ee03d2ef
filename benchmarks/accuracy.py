"""Train the CPU recipes on a real dataset, and print the figures of docs/results.md.

    python benchmarks/accuracy.py methods DIR --labels 23
    python benchmarks/accuracy.py strategies DIR --labels 12

DIR holds splits/{val,test}.txt and splits/LABELS/seedN/{labeled,unlabeled}.txt. Finished runs are
kept, so the same command goes on after an interruption.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from semiseg.files import read_json, write_json
from semiseg.results import curve_rows

REPOSITORY = Path(__file__).parents[1]
METHODS = ("rml", "cnn_alone", "cached", "unimatch_v2", "fixmatch", "fixmatch_ccssl", "supervised", "default")
STRATEGIES = ("cdal_cs", "cdal_rl", "activeft", "revival", "random")


def train(command: str, folder: Path, options: list[Any], environment: dict[str, str]) -> dict[str, float]:
    """Run a command to its end, and return what it cost."""
    folder.mkdir(parents=True, exist_ok=True)
    words = [sys.executable, REPOSITORY / "train.py", command, "--run_dir", folder, *options]
    start = time.monotonic()
    with (folder / "output.txt").open("a") as output:
        process = subprocess.Popen(
            [*map(str, words)], stdout=output, stderr=output, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{folder} failed. See output.txt there.")
    return {
        "wall": time.monotonic() - start,
        "cpu": usage.ru_utime + usage.ru_stime,
        "gb": usage.ru_maxrss / 2**20,
    }


def cnn_alone(folder: Path) -> Path:
    """A config that trains `cpu/rml`'s CNN for as many steps, on the same labelled batches."""
    config = yaml.safe_load((REPOSITORY / "configs/cpu/rml.yaml").read_text())
    mutual = config["model"]["init_args"]
    kept = {name: mutual[name] for name in ("lr", "lr_warmup", "ema_decay", "labeled_loss")}
    config["model"] = {
        "class_path": "semiseg.lightning_modules.Supervised",
        "init_args": kept | {"network": mutual["cnn"]},
    }
    (path := folder / "cnn_alone.yaml").write_text(yaml.safe_dump(config))
    return path


def method_results(name: str, folder: Path, data: list[Any]) -> dict[str, Any]:
    if not (folder / "cost.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # only a whole run, from a cold cache, can be timed
        folder.mkdir(parents=True)
        config = cnn_alone(folder) if name == "cnn_alone" else f"cpu/{name}"
        with tempfile.TemporaryDirectory() as cache:
            write_json(
                folder / "cost.json",
                train("fit", folder, ["--config", config, *data], {"SEMISEG_CACHE": cache}),
            )
    return read_json(folder / "metrics.json") | read_json(folder / "cost.json")


def strategy_results(name: str, folder: Path, data: list[Any], budget: int) -> dict[str, Any]:
    recipe = ["--config=cpu/cached", "--trainer.max_steps=150", "--model.unlabeled_weight=0"]
    train(
        "rounds",
        folder,
        [*recipe, *data, "--simulate", "--rounds=3", "--strategy", name, "--budget", budget],
        {},
    )
    return {f"{row['labels']} labels": row["test/miou"] for row in curve_rows(folder)}


def cell(values: list[float], digits: int) -> str:
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["methods", "strategies"])
    parser.add_argument("root", type=Path)
    parser.add_argument(
        "--labels", type=int, required=True, help="The splits' size, and each round's budget."
    )
    parser.add_argument("--splits", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", help="Some of the rows.")
    parser.add_argument("--runs", type=Path, default=Path("runs/accuracy"))
    options = parser.parse_args()
    for name in options.only or (METHODS if options.table == "methods" else STRATEGIES):
        results = []
        for split in options.splits:
            folder = options.runs / f"{options.root.resolve().name}_{options.labels}" / f"{name}_{split}"
            data = ["--data.root", options.root, "--data.val=splits/val.txt", "--data.test=splits/test.txt"]
            data += [
                f"--data.{kind}=splits/{options.labels}/seed{split}/{kind}.txt"
                for kind in ("labeled", "unlabeled")
            ]
            if options.table == "methods":
                results.append(method_results(name, folder, data))
            else:
                results.append(strategy_results(name, folder, data, options.labels))
        digits = {key: 3 for key in results[0] if "miou" in key or "labels" in key}
        digits |= {"steps": 0, "wall": 0, "cpu": 0, "gb": 1} if options.table == "methods" else {}
        print(
            f"{name}:",
            ", ".join(f"{key} {cell([x[key] for x in results], n)}" for key, n in digits.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
