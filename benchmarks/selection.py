"""Time each selection strategy on generated descriptors: `python benchmarks/selection.py [CASE ...]`.

Each case runs in its own process. The times cover selection alone; the peak memory is the whole process's,
descriptors and torch included.
"""

import argparse
import logging
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from semiseg.acquisition import Descriptors, select
from semiseg.acquisition.descriptors import ClassConfusion, Patches, Regions


def clustered(size: int, width: int, clusters: int = 300) -> torch.Tensor:
    """Unit vectors in overlapping clusters."""
    return F.normalize(
        torch.randn(clusters, width)[torch.randint(clusters, (size,))] + torch.randn(size, width)
    )


def embeddings(size: int) -> Descriptors:
    return Descriptors.from_embeddings(clustered(size, 384))


def predictions(size: int, classes: int = 19, present: int = 14) -> Descriptors:
    """About `present` classes an image, each confused at random with the others."""
    shares = F.normalize(torch.rand(size, classes) * (torch.rand(size, classes) < present / classes), p=1)
    own_class = shares.nonzero()[:, 1:].clone()
    rows = torch.empty(len(own_class), classes)
    for chunk, own in zip(rows.split(100_000), own_class.split(100_000), strict=True):
        chunk.copy_(torch.randn(chunk.shape).scatter_(1, own, 4.0).softmax(1))
    return Descriptors(size, confusion=ClassConfusion(shares, rows))


def regions(size: int, per_image: int = 12, classes: int = 19) -> Descriptors:
    vectors = clustered(size * per_image, 128)
    histograms = (8 * vectors @ torch.randn(128, classes)).softmax(1)
    return Descriptors(size, regions=Regions(vectors, torch.arange(len(vectors)) // per_image, histograms))


def patches(size: int) -> Descriptors:
    vectors = torch.empty(size, 32, 128, dtype=torch.half)
    typical = clustered(100_000, 128).half()
    for chunk in vectors.split(1000):
        chunk.copy_(typical[torch.randint(len(typical), chunk.shape[:2])])
    return Descriptors(size, patches=Patches(vectors, torch.randn(size, 32).softmax(1)))


class Case(NamedTuple):
    strategy: str
    build: Callable[[], Descriptors]
    labeled: int
    budget: int
    options: dict[str, Any] = {}  # noqa: RUF012


CASES = {
    "coverage": Case("coverage", lambda: patches(100_000), 1000, 1000),
    "cdal_cs_3k": Case("cdal_cs", lambda: predictions(2975), 300, 150),
    "cdal_cs_1m": Case("cdal_cs", lambda: predictions(1_000_000), 1000, 1000),
    "cdal_cs_150_classes": Case("cdal_cs", lambda: predictions(100_000, 150, 12), 1000, 1000),
    "activeft": Case("activeft", lambda: embeddings(100_000), 0, 1000, {"steps": 100}),
    "cdal_rl": Case(
        "cdal_rl", lambda: replace(predictions(21_000), embeddings=clustered(21_000, 384)), 1000, 200
    ),
    "revival": Case("revival", lambda: regions(21_000), 1000, 200),
    "coreset": Case("coreset", lambda: embeddings(100_000), 1000, 1000),
    "kmeans": Case("kmeans", lambda: embeddings(100_000), 1000, 1000),
}


def measure(name: str, threads: int) -> str:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    strategy, build, labeled, budget, options = CASES[name]
    descriptors = build()
    wall, cpu = time.perf_counter(), time.process_time()
    selection = select(
        strategy, descriptors, range(labeled), budget, torch.Generator().manual_seed(0), **options
    )
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    assert len(set(selection.indices)) == budget
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"| {name} | {wall:.2f} | {cpu:.2f} | {gigabytes:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)}; choose from {', '.join(CASES)}")
    print("| Case | Wall (s) | CPU (s) | Peak memory (GB) |\n|---|---|---|---|", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in arguments.cases or CASES:
            print(pool.submit(measure, name, arguments.threads).result(), flush=True)


if __name__ == "__main__":
    main()
