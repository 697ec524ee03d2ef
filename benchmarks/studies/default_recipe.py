"""What the unlabelled images give `cpu/default`, whether that lasts, and what it costs."""

import statistics

from bench import DEFAULT, LABELS, LABELS_ALONE, ONE_NETWORK, SPLITS, TITLES, Bench, Tables
from runner import Result
from tables import Runs, cell, differences, figures, gain, markdown, mean, plot_curves

CONTROL = (*DEFAULT, LABELS_ALONE)
THREE_TIMES = "--trainer.max_steps=3600"


def headline(bench: Bench) -> Tables:
    """The default beside its control, and beside all the labels."""

    def on_all_labels(dataset: str) -> Result:
        return bench.fit(f"all_labels/{dataset}", dataset, bench.lines(dataset, "train"), ONE_NETWORK)

    default, control = {}, {}
    for dataset in LABELS:
        default[dataset] = bench.on_splits("default", dataset, DEFAULT)
        control[dataset] = bench.on_splits("control", dataset, CONTROL)
    ceiling = {dataset: [bench.runner.later(on_all_labels, dataset)] for dataset in LABELS}

    def gap_closed(dataset: str) -> float:
        floor = mean(control[dataset])
        return (mean(default[dataset]) - floor) / (mean(ceiling[dataset]) - floor)

    def tables() -> dict[str, str]:
        rows = [
            ["Control: the labels alone", *(cell(control[each]) for each in LABELS)],
            ["`cpu/default`", *(cell(default[each]) for each in LABELS)],
            ["Gain over the control", *(gain(default[each], control[each]) for each in LABELS)],
            ["Smallest gain", *(f"{min(differences(default[each], control[each])):+.3f}" for each in LABELS)],
            ["All labels, one run", *(cell(ceiling[each]) for each in LABELS)],
            ["Share of the gap to all labels closed", *(f"{gap_closed(each):.0%}" for each in LABELS)],
            ["`cpu/default` at its best validation", *(cell(default[each], "test/miou") for each in LABELS)],
        ]
        streets, street_control = default["camvid"], control["camvid"]
        classes = [
            [key.removeprefix("test/iou/"), cell(street_control, key), gain(streets, street_control, key)]
            for key in streets[0].result()
            if key.startswith("test/iou/")
        ]
        curves = {
            title: {"control": figures(control[each], "curve"), "default": figures(default[each], "curve")}
            for title, each in zip(TITLES, LABELS, strict=True)
        }
        plot_curves(curves, xlabel="step", ylabel="validation mIoU").savefig(bench.pictures / "training.png")
        return {
            "headline": markdown(["", *TITLES], rows),
            "classes": markdown(["CamVid class", "Control", "Gain from unlabelled images"], classes),
        }

    return tables


def second_network(bench: Bench) -> Tables:
    """The default against the same recipe without its CNN."""
    both = [bench.on_splits("default", dataset, DEFAULT) for dataset in LABELS]
    alone = [bench.on_splits("one_network", dataset, ONE_NETWORK) for dataset in LABELS]

    def tables() -> dict[str, str]:
        pairs = list(zip(both, alone, strict=True))
        average = statistics.fmean(statistics.fmean(differences(*pair)) for pair in pairs)
        rows = [
            ["The Transformer teaching itself", *map(cell, alone), ""],
            ["Gain from the CNN", *(gain(*pair) for pair in pairs), f"{average:+.3f}"],
        ]
        return {"second_network": markdown(["", *TITLES, "Mean"], rows)}

    return tables


def robustness(bench: Bench) -> Tables:
    """The first split's gain with foreign images in the pool, and with three times the steps."""

    def first_split(name: str, *recipe: str, foreign: bool = False) -> list[Runs]:
        return [bench.on_splits(name, dataset, recipe, SPLITS[:1], foreign) for dataset in LABELS]

    control = first_split("control", *CONTROL)
    comparisons = {
        "As above": (first_split("default", *DEFAULT), control),
        "30% of the pool from the other datasets": (first_split("foreign", *DEFAULT, foreign=True), control),
        "3,600 steps, for the control too": (
            first_split("long", *DEFAULT, THREE_TIMES),
            first_split("long_control", *CONTROL, THREE_TIMES),
        ),
    }

    def tables() -> dict[str, str]:
        rows = [[title, *map(gain, *pair, strict=True)] for title, pair in comparisons.items()]
        return {"robustness": markdown(["Gain over the control", *TITLES], rows)}

    return tables


def cost(bench: Bench) -> Tables:
    """CamVid's first split from an empty cache. It runs at once, before any other run takes a core."""
    run = bench.fit("cold/camvid_0", "camvid", bench.split("camvid", 0), DEFAULT[:1], alone=True)
    row = [f"{run['seconds']:.0f} s", f"{run['gb']:.1f} GB"]
    return lambda: {"cost": markdown(["Wall time", "Peak memory, with mapped files"], [row])}
