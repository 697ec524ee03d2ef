"""Measure accuracy on real data, and rewrite the tables and plots of docs/results.md.

    python benchmarks/accuracy.py DATA

DATA holds camvid, steel, wbc and magnetic_tile, each with splits/{train,val,test}.txt and
splits/LABELS/seedN/labeled.txt. Each run's figures go to benchmarks/accuracy.jsonl, and a run that is
there with the same settings is not repeated. So the same command resumes; delete lines to measure again.
"""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import Bench
from runner import NotMeasured, Runner
from studies import STUDIES

from semiseg.io.files import write_text
from semiseg.runtime.process import usable_cores

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=[*STUDIES], help="Some of the studies.")
    parser.add_argument(
        "--jobs", type=int, default=usable_cores(), help="Runs at once, one a core. 0 only writes the tables."
    )
    parser.add_argument("--matching", default="", help="Start only runs with this in their name, as camvid.")
    parser.add_argument("--accelerator", default="cpu", help="With cuda, the runs share one GPU.")
    parser.add_argument("--runs", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--record", type=Path, default=HERE / "accuracy.jsonl")
    parser.add_argument("--page", type=Path, default=HERE.parent / "docs/results.md")
    options = parser.parse_args()
    runner = Runner(
        options.runs.resolve(), options.record, options.jobs, options.accelerator, options.matching
    )
    bench = Bench(options.data.resolve(), runner, pictures=options.page.parent / "pictures")
    try:
        # Every study is queued before any is waited for, so that no core idles between them.
        queued = {}
        for name in sorted(options.only, key=list(STUDIES).index):
            with reporting_gaps(name):
                queued[name] = STUDIES[name](bench)
        for name, tables in queued.items():
            with reporting_gaps(name):
                for marker, table in tables().items():
                    print(f"{marker}\n\n{table}\n", flush=True)
                    replace_table(options.page, marker, table)
        runner.finish()
    finally:
        runner.stop()


@contextmanager
def reporting_gaps(study: str) -> Iterator[None]:
    try:
        yield
    except NotMeasured as missing:
        print(f"{study} is not complete: the record lacks {missing}.")


def replace_table(page: Path, name: str, table: str) -> None:
    """Put `table` between the page's `<!-- name -->` and the next `<!-- end -->`."""
    marked = re.compile(f"(?<=<!-- {name} -->).*?(?=<!-- end -->)", re.DOTALL)
    write_text(page, marked.sub(lambda _: f"\n{table}\n", page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()
