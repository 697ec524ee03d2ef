import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from semiseg.console.help import USAGES
from tests import tiny


def test_help_fits_a_screen_and_imports_no_torch():
    program = (
        "import sys, semiseg.cli\n"
        "try: semiseg.cli.main(sys.argv[1:])\n"
        "finally: assert 'torch' not in sys.modules"
    )
    for words in (["--help"], *([command, "--help"] for command in USAGES)):
        text = subprocess.check_output([sys.executable, "-c", program, *words], cwd=tiny.REPO, text=True)
        assert 5 < len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 100, text


@pytest.mark.parametrize("command", USAGES)
def test_the_full_help_has_every_flag_of_the_short_one(command, capsys):
    texts = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit, match="0"):
            tiny.run(command, flag)
        texts.append(capsys.readouterr().out)
    flags = [
        line.split()[0].removesuffix("NAME") for line in texts[0].splitlines() if line.startswith("  --")
    ]
    assert flags and [flag for flag in flags if flag not in texts[1]] == []


@pytest.mark.parametrize(
    ("words", "suggestion"),
    [
        ("ft", "fit"),
        ("fit --config quickstart --data.rot x", "--data.root"),
        ("fit --config quickstart --run-dir x", "--run_dir"),
        ("fit --config quickstart --lr 1", "--model.lr"),
        ("fit --config quickstart --max_steps 1", "--trainer.max_steps"),
        ("fit --config quickstart --model.treshold 1", "threshold"),
        ("fit --config quickstart --model.cnn.encodr x", "encoder"),
        ("fit --config quickstart --model.labeled_loss.balanse 1", "labeled_loss.balance"),
        ("fit --config cpu/rlm", "cpu/rml"),
        ("predict --ckpt_path x --input x --output x --overlys", "--overlays"),
        ("select --run_dir x --budget 1 --strategy kmean", "kmeans"),
        ("select --run_dir x --budget 1 --strategy kmeans --options {step:1}", "steps"),
    ],
)
def test_a_typo_gets_a_suggestion(refused, words, suggestion, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"Did you mean {suggestion}?" in refused(*(word.replace(":", ": ") for word in words.split()))


def test_a_typo_in_a_config_file_gets_a_suggestion(tmp_path, refused):
    (tmp_path / "mine.yaml").write_text("data: {crop_sise: 64}")
    assert "--data.crop_size?" in refused("fit", "--config=quickstart", "--config", tmp_path / "mine.yaml")


@pytest.fixture
def follow(capsys):
    """Runs a command, and returns the words of the next step that it printed."""

    def run(*words):
        capsys.readouterr()
        tiny.run(*words)
        *_, heading, line = capsys.readouterr().out.splitlines()
        assert heading.startswith("Next, ")
        return shlex.split(line)[1:]

    return run


def test_each_next_step_can_be_pasted(tmp_path, scenes, follow, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = shutil.copytree(scenes, "my images é")
    config = tiny.config(tmp_path / "small")[:2]
    fit = follow("check", "--data.root", root)
    report = follow(*fit[:1], *config, *fit[1:])
    assert report == ["report", "runs/my images é"] and follow(*report)[-1].startswith("file://")

    best = Path(report[1], "checkpoints/best.ckpt")
    import_labels = follow(
        "select", "--ckpt_path", best, "--run_dir", report[1], "--budget=2", "--format=folder"
    )
    _, second = follow(*follow(*import_labels, "--accept_unchanged"))
    assert tiny.read(f"{second}/metrics.json")["images/labeled"] == 6

    export = follow("validate", "--ckpt_path", best)
    assert follow("predict", "--ckpt_path", best, "--input", f"{root}/images/test", "--output=out") == export
    assert "house" in subprocess.check_output([sys.executable, *follow(*export)], text=True)


def test_the_next_steps_of_rounds_lead_from_one_to_the_next(tmp_path, scenes, follow):
    options = [*tiny.config(tmp_path / "run", root=scenes), "--budget=2", "--rounds=2", "--format=folder"]
    import_labels = follow("rounds", *options)
    follow(*follow(*import_labels, "--accept_unchanged"))
    assert tiny.read(tmp_path / "run/round_01/metrics.json")["images/labeled"] == 6
