"""Measure accuracy on real data, and rewrite the tables and the plot of docs/results.md.

    python benchmarks/accuracy.py DATA

DATA holds camvid, wbc and magnetic_tile, each with splits/{train,val,test}.txt and
splits/LABELS/seedN/{labeled,unlabeled}.txt. Finished runs are kept, so the same command goes on
after an interruption.
"""

import argparse
import re
from pathlib import Path

from runner import Runner
from studies import STUDIES, Bench

from semiseg.io.files import write_text
from semiseg.runtime.process import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=[*STUDIES], help="Some of the studies.")
    parser.add_argument("--seconds", type=int, default=50, help="CPU-seconds of each run of `methods`.")
    parser.add_argument("--steps", type=int, default=150, help="Steps of each run of `ablations`.")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="Runs at once, each on one core.")
    parser.add_argument("--runs", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[1] / "docs/results.md")
    options = parser.parse_args()
    runner = Runner(options.runs.resolve(), options.jobs)
    bench = Bench(options.data.resolve(), runner, options.seconds, options.steps, options.page.parent)
    try:
        # Every study is queued before any is waited for, so that no core idles between them.
        for tables in [STUDIES[name](bench) for name in options.only]:
            for name, table in tables().items():
                print(f"{name}\n\n{table}\n", flush=True)
                replace_table(options.page, name, table)
    finally:
        runner.stop()


def replace_table(page: Path, name: str, table: str) -> None:
    """Put `table` between the page's `<!-- name -->` and the next `<!-- end -->`."""
    marked = re.compile(f"(?<=<!-- {name} -->).*?(?=<!-- end -->)", re.DOTALL)
    write_text(page, marked.sub(lambda _: f"\n{table}\n", page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()
