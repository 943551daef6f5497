import fitsio
import pytest

from lae_plugin.training.mock import write_mock


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A coadd of 60 simulated spectra, most of them LAEs, and its truth."""
    directory = tmp_path_factory.mktemp("simulated")
    (coadd,) = write_mock(directory, 60, seed=3, lae_rate=0.7)
    return coadd, fitsio.read(directory / "truth.fits")
