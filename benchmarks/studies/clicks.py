"""What the default learns from simulated clicks alone, and which strategy asks the best questions."""

from bench import DEFAULT, LABELS, NO_PROGRESS_BAR, SPLITS, TITLES, Bench, Tables
from runner import Result
from tables import Runs, cell, figures, gain, markdown, mean, mean_and_spread, plot_curves

from semiseg.io.files import read_json
from semiseg.runs.folder import RunFolder

STRATEGIES = ("diverse_margin", "revival", "cdal_cs", "margin", "random")
BUDGETS = (250, 500, 1000, 2000)
CLICKS = 1000
ERROR_RATE = 0.1


def _quick_scores(run: RunFolder) -> Result:
    return {"curve": [[answers, miou] for answers, miou, _, _ in read_json(run.clicks)["scores"]]}


def _label_words(bench: Bench, name: str, dataset: str, seed: int, *options: str) -> list[str]:
    data = bench.data_options(name, dataset, labeled=[])
    return ["label", "--simulate", f"--seed_everything={seed}", *options, *data]


def point_strategies(bench: Bench) -> Tables:
    """The page's quick model on CamVid's validation points, as each strategy's answers come in."""

    def ask(strategy: str, seed: int) -> Result:
        name = f"point_strategies/{strategy}_{seed}"
        words = _label_words(bench, name, "camvid", seed, f"--strategy={strategy}", f"--clicks={BUDGETS[-1]}")
        return bench.runner.run(name, words, measure=_quick_scores)

    runs = {each: [bench.runner.later(ask, each, seed) for seed in SPLITS] for each in STRATEGIES}

    def row(strategy: str) -> list[str]:
        curves = [dict(run.result()["curve"]) for run in runs[strategy]]
        return [f"`{strategy}`", *(mean_and_spread([each[count] for each in curves]) for count in BUDGETS)]

    header = ["Validation mIoU after", *(f"{count:,} clicks" for count in BUDGETS)]
    return lambda: {"point_strategies": markdown(header, map(row, STRATEGIES))}


def _on_clicks(bench: Bench, variant: str, dataset: str, count: int, *options: str) -> Runs:
    """Queue, for each seed, the answers and then the default's fit on them."""

    def fit(seed: int) -> Result:
        name = f"{variant}/{dataset}_{count}_{seed}"
        asking = f"{name}_answers", _label_words(bench, name, dataset, seed, f"--clicks={count}", *options)
        answers = bench.runner.folder_of(*asking).path
        data = bench.data_options(name, dataset, labeled=[])
        words = ["fit", *DEFAULT, *data, f"--labels_from={answers}", NO_PROGRESS_BAR]
        return bench.runner.run(name, words, needs=asking)

    return [bench.runner.later(fit, seed) for seed in SPLITS]


def clicks(bench: Bench) -> Tables:
    """The default on 1,000 clicks, against the default on each dataset's masks."""
    on_clicks = [_on_clicks(bench, "clicks", dataset, CLICKS) for dataset in LABELS]
    on_masks = [bench.on_splits("default", dataset, DEFAULT) for dataset in LABELS]

    def tables() -> dict[str, str]:
        shares = [f"{mean(ours) / mean(masks):.0%}" for ours, masks in zip(on_clicks, on_masks, strict=True)]
        rows = [[f"{CLICKS:,} clicks", *map(cell, on_clicks)], ["As a share of the masks' score", *shares]]
        return {"clicks": markdown(["", *TITLES], rows)}

    return tables


def click_budgets(bench: Bench) -> Tables:
    """CamVid with twice the clicks."""
    usual, doubled = (_on_clicks(bench, "clicks", "camvid", count) for count in (CLICKS, 2 * CLICKS))

    def tables() -> dict[str, str]:
        rows = [
            [f"{CLICKS:,} clicks", cell(usual), ""],
            [f"{2 * CLICKS:,} clicks", cell(doubled), gain(doubled, usual)],
        ]
        return {"click_budgets": markdown(["CamVid", "Test mIoU", "Gain"], rows)}

    return tables


def wrong_clicks(bench: Bench) -> Tables:
    """CamVid with some wrong answers."""
    usual = _on_clicks(bench, "clicks", "camvid", CLICKS)
    wrong = _on_clicks(bench, "wrong_clicks", "camvid", CLICKS, f"--error_rate={ERROR_RATE}")

    def tables() -> dict[str, str]:
        row = [f"{CLICKS:,} clicks, {ERROR_RATE:.0%} of them wrong", cell(wrong), gain(wrong, usual)]
        return {"wrong_clicks": markdown(["CamVid", "Test mIoU", "Against right answers"], [row])}

    return tables


def click_curve(bench: Bench) -> Tables:
    """CamVid's score against the number of clicks, beside that of its masks and of random points."""
    on_clicks = [_on_clicks(bench, "clicks", "camvid", count) for count in BUDGETS]
    at_random = _on_clicks(bench, "random_clicks", "camvid", 3 * CLICKS, "--strategy=random")
    on_masks = bench.on_splits("default", "camvid", DEFAULT)

    def tables() -> dict[str, str]:
        by_seed = zip(*map(figures, on_clicks), strict=True)
        lines = {
            "clicks": [list(zip(BUDGETS, scores, strict=True)) for scores in by_seed],
            f"{LABELS['camvid']} masks": [[(count, each) for count in BUDGETS] for each in figures(on_masks)],
        }
        plot = plot_curves({"CamVid": lines}, xlabel="clicks", ylabel="test mIoU")
        plot.savefig(bench.pictures / "clicks.png")
        picture = "![Test mIoU against clicks, beside that of masks](pictures/clicks.png)"
        return {"click_curve": f"{picture}\n\n{3 * CLICKS:,} random points give {cell(at_random)}."}

    return tables
