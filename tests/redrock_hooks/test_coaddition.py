"""Per-exposure input, against desispec's coaddition of the whole file."""

import sys

import numpy as np
import pytest
from astropy.table import Table
from desispec.coaddition import coadd
from desispec.io import read_spectra
from desispec.maskbits import fibermask
from desispec.spectra import Spectra

from redrock_hooks.batch import make_batch, open_batch
from redrock_hooks.io.coadd import Coadd

WAVES = {"b": np.arange(4000, 4080, 0.8), "r": np.arange(6000, 6080, 0.8), "z": np.arange(8000, 8080, 0.8)}
STATUSES = [0, 0, 0, fibermask.BADPOSITION, fibermask.BADAMPR, fibermask.POORPOSITION, fibermask.BROKENFIBER]


def make_exposures(targetids, status, rng):
    shape = len(targetids), 100
    flux, ivar = {band: rng.normal(size=shape) for band in WAVES}, {band: rng.uniform(0.5, 1, shape) for band in WAVES}
    mask = {band: (rng.random(shape) < 0.05).astype("u4") for band in WAVES}
    resolution = {band: rng.random((len(targetids), 3, 100)) for band in WAVES}
    columns = {"EXPID": np.arange(len(targetids)), "FIBERSTATUS": status, "DESI_TARGET": rng.integers(8, size=shape[0])}
    return Spectra(list(WAVES), WAVES, flux, ivar, mask, resolution, Table({"TARGETID": targetids, **columns}))


def assert_equals_desispec(batch, spectra):
    coadd(spectra, cosmics_nsig=4)
    for name in "TARGETID", "COADD_FIBERSTATUS", "DESI_TARGET":
        assert batch.fibermap[name].tolist() == spectra.fibermap[name].tolist()
    for band in "brz":
        arm, ivar = batch.spectra.arm(band.upper()), spectra.ivar[band] * (spectra.mask[band] == 0)
        assert ivar.any()
        np.testing.assert_allclose(arm.ivar, ivar, rtol=1e-5)
        np.testing.assert_allclose(arm.flux[ivar > 0], spectra.flux[band][ivar > 0], rtol=1e-4, atol=1e-5)
        diagonals = batch.spectra.resolution(band.upper())
        center = diagonals.shape[1] // 2
        np.testing.assert_allclose(
            diagonals[:, center][ivar > 0], spectra.resolution_data[band][:, center][ivar > 0], 1e-4
        )


def test_random_exposures_are_coadded_as_by_desispec(monkeypatch, capfd):
    monkeypatch.setattr("redrock_hooks.io.coaddition.CHUNK_SIZE", 7)
    rng = np.random.default_rng(0)
    spectra = make_exposures(rng.integers(20, size=60), rng.choice(STATUSES, 60), rng)
    spectra.flux["b"][rng.integers(60, size=20), 50] += 40
    batch = make_batch([Coadd.from_desispec(spectra[:])], None)
    batch.spectra.arm("B")
    assert capfd.readouterr() == ("", "")
    assert_equals_desispec(batch, spectra)


@pytest.mark.filterwarnings("ignore")  # desispec's, for the dead fibers
def test_real_exposures_are_coadded_as_by_desispec(shared):
    path = shared / "real/coadds/spectra-sv3-dark-26065.fits"
    spectra = read_spectra(str(path))
    with open_batch(path, None) as (batch, _):
        assert_equals_desispec(batch, spectra)


def test_a_bad_first_exposure_and_a_cosmic_ray_in_one_exposure_are_ignored():
    spectra = make_exposures([7] * 5, [fibermask.BADPOSITION, 0, 0, 0, 0], np.random.default_rng(0))
    spectra.flux["b"][0] = 1000
    spectra.flux["b"][2, 50], spectra.mask["b"][:, 48:53] = 100, 0
    batch = make_batch([Coadd.from_desispec(spectra)], None)
    assert batch.fibermap["COADD_FIBERSTATUS"].tolist() == [0]
    assert abs(batch.spectra.arm("B").flux).max() < 4


def test_a_run_on_coadds_does_not_import_desispec(tmp_path, run_command):
    script = """if True:
        import sys
        from pathlib import Path
        from tests.redrock_hooks import fake_plugin
        assert not fake_plugin.run(fake_plugin.write_pair(Path("in")), "out").failed
        assert not {"desispec", "redrock", "astropy", "scipy"} & sys.modules.keys()
    """
    process = run_command(sys.executable, "-c", script, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
