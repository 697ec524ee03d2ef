import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
gc.set_threshold(50_000)  # Each full collection walks all of torch.


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["SEMISEG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real datasets beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small dataset that no test may change."""
    from tests import tiny

    return tiny.write_small_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """The folder of a finished run of mutual learning that has learnt something."""
    from tests import tiny

    folder = tmp_path_factory.mktemp("trained") / "run"
    trainer = {"max_steps": 40, "val_check_interval": 15}
    tiny.fit(folder, "RobustMutualLearning", scenes, model={"ema_decay": 0.7, "warmup": 0.8}, trainer=trainer)
    return folder


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail cleanly, and returns its message."""
    from tests import tiny

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            tiny.run(*args)
        message = capsys.readouterr().err
        assert stop.value.code == 1 and "error: " in message and "Traceback" not in message
        return message[message.index("error: ") :]

    return run
