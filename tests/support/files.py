"""Coadd files and finished runs whose content a test controls, so that it does not depend on the detector's weights."""

import shutil

import fitsio
import numpy as np

from lae_plugin.detect.grid import ARM_PIXELS, ARM_SLICES, ARM_WAVES, WAVE
from lae_plugin.detect.prior import make_priors
from lae_plugin.detect.verdicts import make_empty_predictions
from lae_plugin.settings import Settings
from lae_plugin.sidecar import make_header_cards, make_sidecar_table
from redrock_hooks.io.fits import make_header_records
from tests.support.spectra import FWHM, make_lya_line, make_noise

FIRST_TARGETID = 39627000000000000


def write_spectra(path, flux, ivar, fibermap, arms="BRZ"):
    """Write a coadd from images on WAVE or on MERGED_WAVE, and a dict of FIBERMAP columns."""
    pixels = ARM_SLICES if flux.shape[1] == WAVE.size else ARM_PIXELS
    path.parent.mkdir(parents=True, exist_ok=True)
    with fitsio.FITS(path, "rw", clobber=True) as hdus:
        hdus.write(fibermap, extname="FIBERMAP")
        for arm in arms:
            hdus.write(ARM_WAVES[arm], extname=f"{arm}_WAVELENGTH")
            hdus.write(flux[:, pixels[arm]].astype("f4"), extname=f"{arm}_FLUX")
            hdus.write(ivar[:, pixels[arm]].astype("f4"), extname=f"{arm}_IVAR")
    return path


def write_coadd(
    path, n, lines=None, *, seed=0, first=0, arms="BRZ", sky=(), extra=0.0, profile=make_lya_line, **columns
):
    """Write `n` noise spectra with TARGETIDs from FIRST_TARGETID + `first`. `lines` maps rows to a Lya wavelength."""
    flux, ivar = make_noise(n, seed)
    flux += extra
    for row, center in (lines or {}).items():
        flux[row] += profile(center)
    objtype = np.where(np.isin(np.arange(n), sky), "SKY", "TGT")
    fibermap = {"TARGETID": FIRST_TARGETID + first + np.arange(n), "OBJTYPE": objtype}
    return write_spectra(path, flux, ivar, fibermap | columns, arms)


def write_emline(coadd):
    """Write the afterburner's file beside `coadd`, with random [O II] fluxes."""
    targetids = fitsio.read(coadd, "FIBERMAP", columns="TARGETID")
    flux = np.random.default_rng(0).normal(2, 3, len(targetids))
    columns = {"TARGETID": targetids, "OII_FLUX": flux, "OII_FLUX_IVAR": np.ones_like(flux)}
    fitsio.write(coadd.with_name(coadd.name.replace("coadd", "emline")), columns, extname="EMLINEFIT", clobber=True)


def write_sidecar(path, targetids, columns, rows=slice(None), settings=None, **cards):
    """Write a sidecar whose `rows` have the predictions and priors in the dict `columns`, and return its table."""
    settings, predictions = settings or Settings(), make_empty_predictions(len(targetids))
    priors = make_priors(len(targetids), settings.rate, settings.z_range)
    for name, values in columns.items():
        (priors if name in priors.dtype.names else predictions)[name][rows] = values
    table = make_sidecar_table(targetids, predictions, settings.delta_v, priors)
    header = make_header_records({**make_header_cards(settings, "abc"), **cards})
    path.parent.mkdir(parents=True, exist_ok=True)
    fitsio.write(path, table, extname="LAE", header=header, clobber=True)
    return table


def write_run(directory, z, spectra, name="0", ids=None, arms="BRZ", fibermap=(), settings=None, **predictions):
    """Write coadd-`name` under directory/in and a sidecar of LAEs at `z` under directory/out; return the latter."""
    ids = FIRST_TARGETID + 1 + np.arange(len(z)) if ids is None else np.array(ids)
    columns = {key: np.full(len(z), value) for key, value in dict(fibermap).items()}
    coadd = write_spectra(directory / f"in/coadd-{name}.fits", *spectra, {"TARGETID": ids, **columns}, arms)
    truth = {"CLASS": "LAE", "Z_LYA": z, "Z_LYA_ERR": 1e-4, "FWHM": FWHM, "FLUX": 50, "FLUX_ERR": 2, "SIGNIFICANCE": 30}
    write_sidecar(directory / f"out/lae-{name}.fits", ids, truth | predictions, settings=settings, COADD=str(coadd))
    return directory / "out"


def write_truth_run(coadd, truth, outdir, limit=None, name="x", redrock=True):
    """Write the sidecar of a simulated `coadd` that detects its first `limit` true LAEs and AGN; return their rows."""
    targetids = fitsio.read(coadd, "FIBERMAP", columns="TARGETID")
    truth = truth[np.isin(truth["TARGETID"], targetids)]
    rows = np.flatnonzero(np.isin(truth["KIND"], ["LAE", "AGN"]) & np.isfinite(truth["Z_LYA"]))[:limit]
    found = truth[rows]
    columns = {key: found[key] for key in ("Z_LYA", "FWHM", "FLUX", "SNR")}
    columns |= {"CLASS": found["KIND"], "P_LAE": 0.9, "Z_LYA_ERR": 3e-4, "SIGNIFICANCE": 3 * found["SNR"]}
    columns |= {"FLUX_ERR": found["FLUX"] / found["SNR"], "CIV_RATIO": np.where(found["KIND"] == "AGN", 0.3, 0.02)}
    cards = {"COADD": str(coadd)} | ({"REDROCK": f"redrock-{name}.fits"} if redrock else {})
    table = write_sidecar(outdir / f"lae-{name}.fits", targetids, columns, rows, **cards)
    if redrock:
        shutil.copy(coadd.with_name(coadd.name.replace("coadd", "redrock")), outdir / cards["REDROCK"])
    return table[rows]
