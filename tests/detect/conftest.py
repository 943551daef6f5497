import pytest

from lae_plugin.detect.loading import load_detector


@pytest.fixture(scope="session")
def fast():
    return load_detector("fast")


@pytest.fixture(scope="session")
def paper():
    return load_detector("paper")
