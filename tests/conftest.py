import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and the yardstick, which lies beside the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "real").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{directory} is missing")
    return directory


@pytest.fixture(scope="session")
def sample():
    """Simulated spectra of every class."""
    from lae_plugin.training.simulator import simulate

    return simulate(1500, seed=20)
