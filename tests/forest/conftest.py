import pytest

from lae_plugin.forest import synthetic_galaxies, train, training

SMALL = training.Hyperparameters(n_estimators=40, max_depth=20, max_features=3)


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture
def small_forest(monkeypatch):
    monkeypatch.setattr(training, "PAPER_HYPERPARAMETERS", SMALL)


@pytest.fixture
def galaxies():
    return synthetic_galaxies(200)


@pytest.fixture(scope="session")
def forest_model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "PAPER_HYPERPARAMETERS", SMALL)
        return train(synthetic_galaxies(1500))
