"""What choosing the labels gains over taking them at random."""

import numpy as np
from bench import DEFAULT, LABELS, LABELS_ALONE, ONE_NETWORK, SPLITS, TITLES, Bench, Tables
from runner import Result
from tables import LAST, Runs, cell, figures, gain, markdown, mean_and_spread, plot_curves

from semiseg.runs.folder import RunFolder

# Without extra views, no round has anything left to encode.
SEMI_SUPERVISED = (*ONE_NETWORK, "--model.cached_features.labeled_views=0", "--data.scale_range=[1,1]")
PROTOCOLS = {
    "Labels alone": ((*SEMI_SUPERVISED, LABELS_ALONE), ("random", "cdal_cs", "cdal_rl", "coverage")),
    "Semi-supervised": (SEMI_SUPERVISED, ("random", "revival")),
}
ROUNDS = 7


def first_labels(bench: Bench) -> Tables:
    """The default on labels that `auto` chose from a bare folder, against as many random ones."""

    def on_chosen(dataset: str, seed: int) -> Result:
        name = f"auto/{dataset}_{seed}"
        options = [f"--budget={LABELS[dataset]}", f"--seed_everything={seed}"]
        query = bench.runner.run(
            f"{name}_query", ["select", *options, *bench.data_options(name, dataset, [])]
        )
        return bench.fit(name, dataset, bench.labels_of(dataset, query["picks"]), DEFAULT)

    random = [bench.on_splits("default", dataset, DEFAULT) for dataset in LABELS]
    chosen = [[bench.runner.later(on_chosen, dataset, seed) for seed in SPLITS] for dataset in LABELS]

    def tables() -> dict[str, str]:
        rows = [
            ["Labels that `auto` chose", *map(cell, chosen)],
            ["Gain over random", *map(gain, chosen, random, strict=True)],
        ]
        return {"auto": markdown(["", *TITLES], rows)}

    return tables


def label_curve(run: RunFolder) -> Result:
    """Read each round's labels and its scores at the last step."""
    rounds = [each.read_metrics() for each in run.rounds().values()]
    keys = {"curve": LAST, "validation": "val/miou_last"}
    return {name: [[each["images/labeled"], each[key]] for each in rounds] for name, key in keys.items()}


def labels_to_reach(runs: Runs, miou: float) -> str:
    """Return the fewest labels with which the mean curve reaches a score."""
    reached = [labels for labels, score in np.mean(figures(runs, "curve"), axis=0) if score >= miou - 1e-9]
    return f"{reached[0]:.0f}" if reached else "not reached"


def rounds(bench: Bench) -> Tables:
    """CamVid in rounds, from 10% of the labels to 40%, by steps of 5%."""
    budget = round(0.05 * len(bench.lines("camvid", "train")))

    def play(protocol: str, strategy: str, seed: int) -> Result:
        recipe, _ = PROTOCOLS[protocol]
        words = [
            *("rounds", *recipe, "--simulate", f"--strategy={strategy}"),
            *(f"--budget={budget}", f"--rounds={ROUNDS}", f"--seed_everything={seed}"),
            *(
                f"--data.root={bench.data / 'camvid'}",
                "--data.labeled_fraction=0.1",
                f"--data.split_seed={seed}",
            ),
            *("--trainer.val_check_interval=1.0", "--trainer.enable_progress_bar=false"),
        ]
        name = f"rounds/{protocol.lower().replace(' ', '_')}/{strategy}_{seed}"
        return bench.runner.run(name, words, measure=label_curve)

    played = {
        protocol: {
            each: [bench.runner.later(play, protocol, each, seed) for seed in SPLITS] for each in names
        }
        for protocol, (_, names) in PROTOCOLS.items()
    }

    def tables() -> dict[str, str]:
        rows, panels = [], {}
        for protocol, strategies in played.items():
            panels[protocol] = {name: figures(runs, "curve") for name, runs in strategies.items()}
            finals = {name: [curve[-1][1] for curve in curves] for name, curves in panels[protocol].items()}
            for name, runs in strategies.items():
                needed = labels_to_reach(runs, float(np.mean(finals["random"])))
                rows.append([protocol, f"`{name}`", mean_and_spread(finals[name]), needed])
        plot_curves(panels, xlabel="labelled images", ylabel="test mIoU").savefig(
            bench.pictures / "rounds.png"
        )
        return {"rounds": markdown(["Training", "Strategy", "Final mIoU", "Labels to reach random's"], rows)}

    return tables
