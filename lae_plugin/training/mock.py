"""Simulated spectra written as a small DESI production, with a truth table."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fitsio
import healpy
import numpy as np
from astropy.table import Table, vstack
from desitarget.targetmask import desi_mask, targetid_mask
from redrock.zwarning import ZWarningMask

from lae_plugin.common.tables import write_table
from lae_plugin.common.validation import check_range, check_seed
from lae_plugin.constants import LYA, OII, TARGETS_PER_FILE
from lae_plugin.detect.grid import ARM_SLICES, ARM_WAVES, WAVE, make_typical_resolution
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.detect.verdicts import COLUMNS
from lae_plugin.training.labeled_spectra import LabeledSpectra
from lae_plugin.training.mock_programs import make_program
from lae_plugin.training.simulator import FILTER_WIDTH
from redrock_hooks.errors import UsageError
from redrock_hooks.io.atomic import atomic_path
from redrock_hooks.io.fits import open_fits

log = logging.getLogger(__name__)

MAX_SPECTRA = 10**6
NSIDE = 64
FIRST_PIXEL = 27000
SEED_KEY = "MOCKSEED"  # marks the files written here, the only ones that may be replaced
TABLE_PATHS = {"TRUTH": "truth.fits", "PRIORS": "priors.fits", "ZCATALOG": "zcatalog/v1/zpix-main-dark.fits"}
GROUP_CARDS = {"SPGRP": "healpix", "SURVEY": "main", "PROGRAM": "dark"}
EXPOSURE_SECONDS, TSNR2_ELG, TSNR2_LRG = 1000.0, 116.3, 82.3  # at depth 1; desispec converts both to that time
BANDS = {"G": (4000, 5450), "R": (5700, 7100), "Z": (8500, 9800)}  # Angstrom: top hats in place of DECam's curves
FLAMBDA_PER_NANOMAGGY = 3.631e-29 * 2.998e18 / 1e-17  # at 1 Angstrom, in the spectra's unit
FIBER_FRACTION = 0.78  # of a point source's light


def write_mock(
    outdir: Path | str,
    n: int = TARGETS_PER_FILE,
    seed: int = 0,
    lae_rate: float | None = None,
    per_file: int = TARGETS_PER_FILE,
    *,
    program: str = "mixed",
    depth: float | None = None,
    z_range: tuple[float, float] | None = None,
) -> list[Path]:
    """Write simulated spectra as coadd and redrock files and a zcatalog, and their truth as ``truth.fits``.

    The redrock rows are drawn at random, not fitted; run `rrdesi` on the coadds for a real fit.

    Parameters
    ----------
    outdir : path
        The output directory. A previous mock in it is replaced.
    n : int
        The number of spectra, at 446 kB each.
    seed : int
        The same seed gives the same files.
    lae_rate : float, optional
        The fraction of the spectra that are LAEs; by default the program's.
    per_file : int
        The number of spectra in each coadd.
    program : {"mixed", "survey", "medium", "red"}
        ``mixed`` has 30% LAEs and many hard contaminants, and ``survey`` the mix of an ELG survey. ``medium`` and
        ``red`` are pilot programs with 60% LAEs, whose redshift priors are written as ``priors.fits``.
    depth : float, optional
        The exposure time in units of 1000 s of dark time; by default the program's. Except in ``mixed`` without a
        `depth`, one seed gives the same sources at every depth.
    z_range : (float, float), optional
        The range of Z_LYA, within 1.97-6.0; by default the program's. A pilot's filters cover it.

    Returns
    -------
    list of Path
        The coadd files.

    Raises
    ------
    UsageError
        If a value is out of range, or `outdir` holds a production that is not a mock.
    """
    check_range("the number of spectra", n, 1, MAX_SPECTRA)
    check_range("per_file", per_file, 1)
    check_seed(seed)
    outdir, mock_program = Path(outdir), make_program(program, lae_rate, z_range, depth)
    _remove_previous_mock(outdir)
    coadds, truths, priors, catalogs = [], [], [], []
    for index, start in enumerate(range(0, n, per_file)):
        rng, pixel = np.random.default_rng([seed, index]), FIRST_PIXEL + index
        spectra, filter_centers = mock_program.draw_spectra(min(per_file, n - start), rng)
        truth = make_truth_table(spectra)
        truth.add_column(_make_targetids(truth["KIND"] == "SKY", pixel, seed), 0, "TARGETID")
        coadd = outdir / f"healpix/main/dark/{pixel // 100}/{pixel}/coadd-main-dark-{pixel}.fits"
        catalogs.append(_write_input_files(coadd, pixel, seed, mock_program.depth or 1.0, spectra, truth, rng))
        if filter_centers is not None:
            z, width = filter_centers / LYA - 1, FILTER_WIDTH / LYA
            priors.append(Table(_make_rows(truth["TARGETID"], Z=z, SIGMA=width, FUNCTION="tophat")))
        log.info("%s: %d spectra", coadd, len(truth))
        coadds.append(coadd)
        truths.append(truth)
    for name, parts in ("TRUTH", truths), ("PRIORS", priors), ("ZCATALOG", catalogs):
        if parts:
            table = Table(vstack(parts), meta={"EXTNAME": name, SEED_KEY: seed} | GROUP_CARDS)
            write_table(table, outdir / TABLE_PATHS[name])
    return coadds


def make_truth_table(spectra: LabeledSpectra) -> Table:
    """Tabulate KIND, Z (systemic), and the Z_LYA, FLUX, SNR and FWHM of Lya, which are NaN without Lya."""
    names = {"Z": "z", "Z_LYA": "z_lya", "FLUX": "line_flux", "SNR": "snr", "FWHM": "fwhm"}
    truth = Table({"KIND": np.array([member.name for member in SourceClass])[spectra.source_class.cpu().numpy()]})
    truth.update({name: getattr(spectra, field).cpu().double().numpy() for name, field in names.items()})
    truth["FLUX"].unit, truth["FWHM"].unit = COLUMNS["FLUX"][1], COLUMNS["FWHM"][1]
    return truth


def _remove_previous_mock(outdir: Path) -> None:
    patterns = *TABLE_PATHS.values(), "healpix/**/coadd-*.fits*", "healpix/**/redrock-*.fits*"
    paths = [path for pattern in patterns for path in outdir.glob(pattern)]
    if foreign := next((path for path in paths if not _is_mock(path)), None):
        raise UsageError(f"{foreign} was not written by rrlae simulate; choose another directory")
    for path in paths:
        path.unlink()


def _is_mock(path: Path) -> bool:
    # A run's OUTDIR holds links to mock coadds, and copies of their headers, but is not a mock.
    is_table = any(path.match(pattern) for pattern in TABLE_PATHS.values())
    try:
        return not path.is_symlink() and SEED_KEY in fitsio.read_header(path, int(is_table))
    except OSError:
        return False


def _make_targetids(sky: np.ndarray, pixel: int, seed: int) -> np.ndarray:
    """TARGETIDs that carry DESI's MOCK bit, and differ between seeds."""
    fields = {"OBJID": np.arange(len(sky)), "BRICKID": pixel, "RELEASE": seed % 2**16, "MOCK": 1, "SKY": sky}
    return np.asarray(sum(np.asarray(value, "i8") << targetid_mask[name].bitnum for name, value in fields.items()))


def _write_input_files(
    coadd: Path, pixel: int, seed: int, depth: float, spectra: LabeledSpectra, truth: Table, rng: np.random.Generator
) -> Table:
    """Write the coadd and its redrock file, and return their rows of a version 1 zcatalog."""
    flux, ivar = spectra.flux.numpy(), spectra.ivar.numpy()
    header = {**GROUP_CARDS, "SPGRPVAL": pixel, "HPXPIXEL": pixel, "HPXNSIDE": NSIDE, "HPXNEST": True, SEED_KEY: seed}
    targetid = truth["TARGETID"]
    columns = _draw_targeting(truth, pixel, rng) | _compute_photometry(flux, ivar)
    fibermaps = {
        "FIBERMAP": _make_rows(targetid, **columns, COADD_EXPTIME=np.float32(depth * EXPOSURE_SECONDS)),
        "EXP_FIBERMAP": _draw_exposures(targetid, pixel, depth, rng),
    }
    scores = _make_rows(targetid, TSNR2_ELG=np.float32(depth * TSNR2_ELG), TSNR2_LRG=np.float32(depth * TSNR2_LRG))
    with _create_fits(coadd, header) as out:
        for name, rows in fibermaps.items():
            out.write(rows, extname=name)
        for arm, pixels in ARM_SLICES.items():
            _write_arm(out, arm, flux[:, pixels], ivar[:, pixels])
        out.write(scores, extname="SCORES")
    redshifts = _draw_redrock_fits(truth, rng)
    with _create_fits(coadd.with_name(coadd.name.replace("coadd", "redrock")), header) as out:
        for name, rows in {"REDSHIFTS": redshifts, **fibermaps, "TSNR2": scores}.items():
            out.write(rows, extname=name)
    group = _make_rows(targetid, HEALPIX=np.int32(pixel), ZCAT_NSPEC=np.int16(1), ZCAT_PRIMARY=True)
    tables = redshifts, fibermaps["FIBERMAP"], scores, group
    return Table({name: rows[name] for rows in tables for name in rows.dtype.names or ()})


@contextmanager
def _create_fits(path: Path, header: dict[str, object]) -> Iterator[fitsio.FITS]:
    with atomic_path(path) as partial:
        with fitsio.FITS(partial, "rw") as out:
            out.write(None, header=header)
            yield out
        with open_fits(partial):  # checks the length: cfitsio can lose the error of a full disk
            pass


def _write_arm(out: fitsio.FITS, arm: str, flux: np.ndarray, ivar: np.ndarray) -> None:
    wave = ARM_WAVES[arm]
    out.write(wave, extname=f"{arm}_WAVELENGTH", header={"BUNIT": "Angstrom"})
    out.write(flux, extname=f"{arm}_FLUX", header={"BUNIT": "10**-17 erg/(s cm2 Angstrom)"})
    out.write(ivar, extname=f"{arm}_IVAR")
    out.write((ivar == 0).astype("u4"), extname=f"{arm}_MASK")
    out.write(make_typical_resolution(*flux.shape), extname=f"{arm}_RESOLUTION")


def _make_rows(targetid: np.ndarray, **columns: object) -> np.ndarray:
    """A structured array in which a single value fills its column."""
    table = Table({"TARGETID": targetid})
    for name, values in columns.items():
        table[name] = values
    return table.as_array()


def _draw_targeting(truth: Table, pixel: int, rng: np.random.Generator) -> dict[str, object]:
    n, sky = len(truth), truth["KIND"] == "SKY"
    ra, dec = healpy.pix2ang(NSIDE << 12, (pixel << 24) + rng.integers(1 << 24, size=n), nest=True, lonlat=True)
    bits = np.select([sky, truth["KIND"] == "QSO"], [desi_mask.SKY, desi_mask.QSO], desi_mask.ELG | desi_mask.ELG_LOP)
    return {
        "COADD_FIBERSTATUS": np.int32(0),
        "TARGET_RA": ra,
        "TARGET_DEC": dec,
        "OBJTYPE": np.where(sky, "SKY", "TGT"),
        "DESI_TARGET": bits.astype("i8"),
        **dict.fromkeys(["BGS_TARGET", "MWS_TARGET", "SCND_TARGET"], np.int64(0)),
        "EBV": rng.uniform(0.01, 0.05, n).astype("f4"),
        "PHOTSYS": "S",
        "COADD_NUMEXP": np.int16(1),
    }


def _compute_photometry(flux: np.ndarray, ivar: np.ndarray) -> dict[str, object]:
    """Broad-band fluxes in nanomaggies, averaged from the noisy spectra."""
    columns: dict[str, object] = {}
    for band, (low, high) in BANDS.items():
        inside = (low < WAVE) & (high > WAVE)
        nanomaggy = (FLAMBDA_PER_NANOMAGGY / WAVE[inside] ** 2).astype("f4")
        precision = ivar[:, inside] @ nanomaggy**2
        mean = (flux[:, inside] * ivar[:, inside]) @ nanomaggy / np.where(precision > 0, precision, 1)
        columns |= {f"FLUX_{band}": mean, f"FLUX_IVAR_{band}": precision, f"FIBERFLUX_{band}": FIBER_FRACTION * mean}
    return columns


def _draw_exposures(targetid: np.ndarray, pixel: int, depth: float, rng: np.random.Generator) -> np.ndarray:
    fiber = rng.permutation(len(targetid)).astype("i4")
    return _make_rows(
        targetid,
        NIGHT=np.int32(20220101),
        EXPID=np.int32(pixel),
        TILEID=np.int32(pixel),
        EXPTIME=depth * EXPOSURE_SECONDS,
        PETAL_LOC=(fiber // TARGETS_PER_FILE).astype("i2"),
        FIBER=fiber,
        FIBERSTATUS=np.int32(0),
    )


def _draw_redrock_fits(truth: Table, rng: np.random.Generator) -> np.ndarray:
    """REDSHIFTS rows with Redrock's errors: it misses Lya, or identifies it as a quasar's or as [O II]."""
    n, source_class, z = len(truth), np.asarray(truth["KIND"]), np.asarray(truth["Z"])
    z_as_oii = (1 + np.asarray(truth["Z_LYA"])) * LYA / np.mean(OII) - 1
    fitted_as = np.where(np.isfinite(z_as_oii) & (source_class != "QSO"), rng.choice(["none", "QSO", "OII"], n), "")
    quasar = (source_class == "QSO") | (fitted_as == "QSO") | ((source_class == "AGN") & (fitted_as == ""))
    z = np.where(fitted_as == "OII", z_as_oii, z)
    failed = (fitted_as == "none") | ~np.isfinite(z) | (~quasar & (z > 1.7))  # where the galaxy templates end
    z = np.where(failed, rng.uniform(0, 1.7, n), z)
    deltachi2 = np.where(failed, rng.uniform(0, 15, n), 10 ** rng.uniform(1, 3, n))
    return _make_rows(
        truth["TARGETID"],
        Z=z,
        ZERR=1e-4,
        ZWARN=ZWarningMask.SMALL_DELTA_CHI2 * (deltachi2 < 9) + ZWarningMask.SKY * (source_class == "SKY"),
        CHI2=rng.chisquare(WAVE.size, n),
        COEFF=np.zeros((n, 10)),
        FITMETHOD=np.full(n, "PCA", "U4"),
        NPIXELS=WAVE.size,
        SPECTYPE=np.select([quasar, source_class == "STAR"], ["QSO", "STAR"], "GALAXY"),
        SUBTYPE=np.select([quasar & (z > 1.5), quasar, source_class == "STAR"], ["HIZ", "LOZ", "M"], "").astype("U20"),
        NCOEFF=np.select([quasar, source_class == "STAR"], [4, 5], 10),
        DELTACHI2=deltachi2,
    )
