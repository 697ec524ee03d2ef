"""The experiments of docs/results.md. Each study queues its runs, and returns what makes its tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner import Result, Runner
from tables import Runs, cell, gain, label_curves, markdown

from semiseg.acquisition.registry import STRATEGIES
from semiseg.io.files import write_text

Tables = Callable[[], dict[str, str]]
SPLITS = (0, 1, 2)
LABELS = {"camvid": 23, "wbc": 8, "magnetic_tile": 32}
TITLES = ("CamVid, 23 labels", "Blood cells, 8", "Magnetic tiles, 32")
METHODS = ("supervised", "fixmatch", "fixmatch_ccssl", "rml", "unimatch_v2")
WITHOUT_MODEL = [name for name, strategy in STRATEGIES.items() if not strategy.needs_model]
BUDGETS = (12, 23, 46)
SAMPLE_SIZES = {"val": 35, "test": 60}
LABELS_ALONE = "--model.unlabeled_weight=0"
SMALL_CROPS = ("--data.crop_size=112", "--data.unlabeled_batch_size=2", "--trainer.limit_val_batches=0")
QUICK_HEAD = (
    *("--config=cpu/cached", LABELS_ALONE, "--trainer.max_steps=200"),
    *("--data.crop_size=168", "--model.rare_crops=0.7", "--model.channel_dropout=0.1"),
)
ABLATIONS = {
    "`cpu/rml`": [],
    "Labels alone": [LABELS_ALONE],
    "No self-rectification": ["--model.rectify=false"],
    "Direct mutual learning, with no teachers": ["--model.indirect=false"],
    "No input noise": ["--model.photometric=false", "--model.cutmix=false"],
    "No model noise": ["--model.dropout=false", "--model.stochastic_depth=false"],
    "Two frozen stages": ["--model.stages=2"],
}


@dataclass
class Bench:
    data: Path
    runner: Runner
    seconds: int
    steps: int
    pictures: Path

    def lines(self, dataset: str, name: str) -> list[str]:
        return (self.data / dataset / f"splits/{name}.txt").read_text().splitlines()

    def listed(self, name: str, lines: Sequence[str]) -> Path:
        write_text(path := self.runner.folder / f"lists/{name}.txt", "".join(f"{line}\n" for line in lines))
        return path

    def split(self, dataset: str, split: int, labels: int | None = None) -> list[str]:
        return self.lines(dataset, f"{labels or LABELS[dataset]}/seed{split}/labeled")

    def sets(self, dataset: str, name: str, labeled: Sequence[str], sampled: bool = False) -> list[str]:
        """The data options. The other training images are the pool, which is listed without its masks."""
        pool = [_image(line) for line in self.lines(dataset, "train") if line not in labeled]
        sets = {"labeled": labeled, "unlabeled": pool}
        for kind, size in SAMPLE_SIZES.items():
            lines = self.lines(dataset, kind)
            sets[kind] = lines[:: -(-len(lines) // size)] if sampled else lines
        options = [f"--data.{kind}={self.listed(f'{name}/{kind}', lines)}" for kind, lines in sets.items()]
        options += ["--data.mask_values=[0,128,255]"] if dataset == "wbc" else []
        return [f"--data.root={self.data / dataset}", *options]

    def fit(
        self,
        name: str,
        dataset: str,
        labeled: Sequence[str],
        recipe: Sequence[str],
        sampled: bool = False,
        **how: bool,
    ) -> Result:
        return self.runner.fit(name, [*self.sets(dataset, name, labeled, sampled), *recipe], **how)

    def on_splits(
        self, name: str, dataset: str, recipe: Callable[[], Sequence[str]], sampled: bool = False
    ) -> Runs:
        def fit(split: int) -> Result:
            return self.fit(
                f"{name}/{dataset}_{split}", dataset, self.split(dataset, split), recipe(), sampled
            )

        return [self.runner.later(fit, split) for split in SPLITS]

    def timed(self, name: str, recipe: Sequence[str], seconds: float) -> list[str]:
        """The recipe with the steps that fill `seconds`, going by a short trial."""
        trial = [
            *recipe,
            "--trainer.max_steps=10",
            "--trainer.limit_val_batches=0",
            "--trainer.limit_test_batches=0",
        ]
        cost = self.fit(f"trials/{name}", "camvid", self.split("camvid", 0), trial)["training"] / 10
        return [*recipe, f"--trainer.max_steps={max(1, round(seconds / cost))}"]

    def chosen(
        self, name: str, strategy: str, seed: int, labeled: list[str], total: int, model: str = ""
    ) -> list[str]:
        """CamVid's `labeled` with the strategy's picks, up to `total`. `model` names the run to choose by."""
        options = [f"--strategy={strategy}", f"--budget={total - len(labeled)}", f"--seed_everything={seed}"]
        options += [f"--ckpt_path={self.runner.folder / model}/checkpoints/best.ckpt"] if model else []
        picks = self.runner.select(
            f"{name}_query", [*self.sets("camvid", f"{name}_query", labeled), *options]
        )
        return labeled + [line for line in self.lines("camvid", "train") if _image(line) in picks]


def _image(line: str) -> str:
    return line.split("\t" if "\t" in line else None)[0]


def headline(bench: Bench) -> Tables:
    """`cpu/default` at its full budget, beside its controls."""
    default, later = ["--config=cpu/default"], bench.runner.later
    cold = bench.fit("default/camvid_0", "camvid", bench.split("camvid", 0), default, alone=True)
    network = "--model.network=semiseg.networks.GuidedViT"
    real_crops = ["--config=cpu/supervised", network, "--trainer.val_check_interval=0.25"]

    def on_chosen(strategy: str, seed: int) -> Result:
        name = f"chosen/{strategy}_{seed}"
        return bench.fit(name, "camvid", bench.chosen(name, strategy, seed, [], LABELS["camvid"]), default)

    def on_twice_as_many(split: int) -> Result:
        return bench.fit(
            f"twice/camvid_{split}", "camvid", bench.split("camvid", split, BUDGETS[-1]), default
        )

    def on_all(dataset: str) -> Result:
        return bench.fit(f"all_labels/{dataset}", dataset, bench.lines(dataset, "train"), default)

    semi, control, everything = {}, {}, {}
    for x in LABELS:
        semi[x] = bench.on_splits("default", x, lambda: default)
        control[x] = bench.on_splits("control", x, lambda: [*default, LABELS_ALONE])
        everything[x] = [later(on_all, x)]
    chosen, covering = ([later(on_chosen, x, seed) for seed in SPLITS] for x in ("auto", "coverage"))
    twice = [later(on_twice_as_many, split) for split in SPLITS]
    supervised = bench.on_splits(
        "supervised", "camvid", lambda: bench.timed("guided", real_crops, cold["training"])
    )

    def tables() -> dict[str, str]:
        rows = [
            ["`cpu/default`", *(cell(semi[x]) for x in LABELS)],
            ["Its control: the labels alone, equal steps", *(cell(control[x]) for x in LABELS)],
            ["Gain over the control", *(gain(semi[x], control[x]) for x in LABELS)],
            ["`cpu/supervised` with the same network, equal time", cell(supervised), "", ""],
            ["Gain over that", gain(semi["camvid"], supervised), "", ""],
            ["`cpu/default` on labels that `auto` chose from a bare folder", cell(chosen), "", ""],
            ["`cpu/default` on labels that `coverage` chose", cell(covering), "", ""],
            ["`cpu/default` on 46 random labels", cell(twice), "", ""],
            ["`cpu/default` on all labels, one run", *(cell(everything[x]) for x in LABELS)],
            ["Validation: `cpu/default`", *(cell(semi[x], "val/miou") for x in LABELS)],
            ["Validation: its control", *(cell(control[x], "val/miou") for x in LABELS)],
            ["Validation: `cpu/supervised`, equal time", cell(supervised, "val/miou"), "", ""],
        ]
        classes = [
            [
                key.split("/")[2],
                cell(control["camvid"], key),
                gain(semi["camvid"], control["camvid"], key),
                cell(chosen, key),
            ]
            for key in cold
            if key.startswith("test/iou/")
        ]
        costs = [f"{cold['wall']:.0f} s", f"{cold['gb']:.1f} GB", f"{cold['training']:.0f}"]
        return {
            "headline": markdown(["", *TITLES], rows),
            "classes": markdown(
                ["CamVid class", "Control", "Gain from unlabelled images", "On the labels that `auto` chose"],
                classes,
            ),
            "cost": markdown(
                ["Wall time", "Peak memory", "CPU-seconds of training", "Those of `cpu/supervised`"],
                [[*costs, cell(supervised, "training", ".0f")]],
            ),
        }

    return tables


def methods(bench: Bench) -> Tables:
    """The five methods at equal CPU-seconds."""
    prefix = f"methods_{bench.seconds}s"

    def recipe(method: str) -> Callable[[], list[str]]:
        return lambda: bench.timed(method, [f"--config=cpu/{method}", *SMALL_CROPS], bench.seconds)

    def on_all(x: str) -> Result:
        return bench.fit(f"{prefix}/all_labels/{x}", x, bench.lines(x, "train"), recipe("supervised")(), True)

    grid = {
        f"`cpu/{method}`": [
            bench.on_splits(f"{prefix}/{method}", x, recipe(method), sampled=True) for x in LABELS
        ]
        for method in METHODS
    }
    grid["`cpu/supervised` on all labels, one run"] = [[bench.runner.later(on_all, x)] for x in LABELS]

    def row(name: str, columns: list[Runs]) -> list[str]:
        seconds = cell([run for runs in columns for run in runs], "training", ".0f")
        return [name, str(columns[0][0].result()["steps"]), seconds, *map(cell, columns)]

    header = ["Config", "Steps", "CPU-seconds", *TITLES]
    return lambda: {"methods": markdown(header, [row(*each) for each in grid.items()])}


def ablations(bench: Bench) -> Tables:
    """Mutual learning without each of its parts, and CCSSL with foreign images, at equal steps."""
    labeled, short = bench.split("camvid", 0), [*SMALL_CROPS, f"--trainer.max_steps={bench.steps}"]

    def queued(name: str, *recipe: str) -> Runs:
        name = f"ablations_{bench.steps}/{name}"
        return [bench.runner.later(bench.fit, name, "camvid", labeled, [*recipe, *short], True)]

    mutual = {
        title: queued("_".join(["rml", *(x[8:] for x in options)]), "--config=cpu/rml", *options)
        for title, options in ABLATIONS.items()
    }
    pool = [_image(line) for line in bench.lines("camvid", "train") if line not in labeled]
    foreign = [f"../{x}/{_image(line)}" for x in LABELS if x != "camvid" for line in bench.lines(x, "train")]
    count = round(len(pool) * 0.3 / 0.7)
    mixed = bench.listed("foreign", pool + [foreign[n * len(foreign) // count] for n in range(count)])
    contrast = {
        f"`cpu/{method}`": [
            queued(method, f"--config=cpu/{method}"),
            queued(f"{method}_foreign", f"--config=cpu/{method}", f"--data.unlabeled={mixed}"),
        ]
        for method in ("fixmatch", "fixmatch_ccssl")
    }
    return lambda: {
        "rml": markdown(
            ["", "Transformer", "CNN"],
            [
                [x, cell(runs, "test/miou/transformer"), cell(runs, "test/miou/cnn")]
                for x, runs in mutual.items()
            ],
        ),
        "ccssl": markdown(
            ["", "CamVid's pool", "30% foreign images"],
            [[x, *map(cell, pair)] for x, pair in contrast.items()],
        ),
    }


def strategies(bench: Bench) -> Tables:
    """Every strategy at three budgets: from a bare folder if it can, and in rounds from random labels."""

    def fit(name: str, labeled: list[str], seed: int) -> Result:
        recipe = [*QUICK_HEAD, f"--seed_everything={seed}"]
        return bench.fit(name, "camvid", labeled, recipe, sampled=True, keep_model=len(labeled) < BUDGETS[-1])

    def at_once(strategy: str, seed: int, total: int) -> Result:
        name = f"strategies/{strategy}_{total}_{seed}"
        random = strategy == "random"
        return fit(
            name,
            bench.split("camvid", seed, total) if random else bench.chosen(name, strategy, seed, [], total),
            seed,
        )

    def in_rounds(strategy: str, seed: int, total: int) -> Result:
        result = at_once("random", seed, BUDGETS[0])
        model, labeled = f"strategies/random_{BUDGETS[0]}_{seed}", bench.split("camvid", seed, BUDGETS[0])
        for size in BUDGETS[1 : BUDGETS.index(total) + 1]:
            name = f"strategies/rounds_{strategy}_{size}_{seed}"
            labeled = bench.chosen(name, strategy, seed, labeled, size, model)
            result, model = fit(name, labeled, seed), name
        return result

    def curve(play: Callable[[str, int, int], Result], strategy: str) -> dict[int, Runs]:
        return {
            total: [bench.runner.later(play, strategy, seed, total) for seed in SPLITS] for total in BUDGETS
        }

    random = curve(at_once, "random")
    bare = {x: curve(at_once, x) for x in WITHOUT_MODEL if x != "random"}
    rounds = {x: curve(in_rounds, x) for x in STRATEGIES if x == "coverage" or x not in WITHOUT_MODEL}
    panels = {"From a bare folder": {"random": random} | bare, "In rounds": {"random": random} | rounds}

    def table(curves: dict[str, dict[int, Runs]], budgets: Sequence[int]) -> str:
        columns = [(split, total) for split in ("test", "val") for total in budgets]
        return markdown(
            [
                "Strategy",
                *(f"{split.replace('val', 'validation').title()}, {total}" for split, total in columns),
            ],
            [
                [f"`{x}`", *(cell(runs[n], f"{split}/miou") for split, n in columns)]
                for x, runs in curves.items()
            ],
        )

    def tables() -> dict[str, str]:
        label_curves(panels).savefig(bench.pictures / "label_curves.png")
        return {"bare": table(panels["From a bare folder"], BUDGETS), "rounds": table(rounds, BUDGETS[1:])}

    return tables


STUDIES = {study.__name__: study for study in (headline, strategies, methods, ablations)}
