import fitsio
import numpy as np
import pytest

from lae_plugin.training.mock import write_mock


@pytest.fixture(scope="package")
def production(tmp_path_factory):
    """160 simulated spectra in two files, with truth.fits. The first file's non-LAEs all pass for sky fibers."""
    directory = tmp_path_factory.mktemp("production")
    coadds = write_mock(directory, 160, seed=5, lae_rate=0.4, per_file=80)
    is_lae = fitsio.read(directory / "truth.fits")["KIND"][:80] == "LAE"
    with fitsio.FITS(coadds[0], "rw") as hdus:
        hdus["FIBERMAP"].write_column("OBJTYPE", np.where(is_lae, "TGT", "SKY"))
    return directory
