"""Small stubs for Redrock's templates, which are not on PyPI. They serve the demo and the tests, not science."""

from pathlib import Path

import fitsio
import numpy as np

from lae_plugin.constants import C_KMS, CIII, CIV, HALPHA, HBETA, LYA, MGII, OII, OIII, SIIV

# Rest wavelength: relative flux.
OII_DOUBLET = {OII[0]: 0.45, OII[1]: 0.55}
NEBULAR_LINES = {HBETA: 0.3, OIII[0]: 0.33, OIII[1]: 1.0, HALPHA: 1.0}
BROAD_LINES = {LYA: 1.0, SIIV[0]: 0.1, CIV[0]: 0.4, CIII[1]: 0.2, MGII[0]: 0.2, HBETA: 0.2}


def write_stub_templates(directory: Path) -> Path:
    """Write a GALAXY and a QSO template into `directory`, and return it, to be used as RR_TEMPLATE_DIR."""
    directory.mkdir(parents=True, exist_ok=True)
    wave = np.arange(1300.0, 10000.0, 0.5)
    lines = [_render_lines(wave, fluxes, 110) for fluxes in (OII_DOUBLET, NEBULAR_LINES)]
    galaxy = [np.ones_like(wave), wave / 4000 - 1, *lines]
    _write_template(directory, "GALAXY", wave, galaxy, _make_redshift_grid(-0.002, 1.6, 250))
    wave = np.arange(650.0, 7000.0, 1.0)
    continuum = (wave / 1450) ** -1.5 * np.where(wave < LYA, 0.7, 1)
    quasar = [continuum, np.ones_like(wave), _render_lines(wave, BROAD_LINES, 2000)]
    _write_template(directory, "QSO", wave, quasar, _make_redshift_grid(0.5, 4, 2000))
    return directory


def _render_lines(wave: np.ndarray, fluxes: dict[float, float], sigma_kms: float) -> np.ndarray:
    center, flux = np.array(list(fluxes.items())).T[:, :, None]
    sigma = center * sigma_kms / C_KMS
    return (flux / sigma * np.exp(-0.5 * ((wave - center) / sigma) ** 2)).sum(axis=0)


def _make_redshift_grid(low: float, high: float, step_kms: float) -> np.ndarray:
    return np.expm1(np.arange(np.log1p(low), np.log1p(high), step_kms / C_KMS))


def _write_template(directory: Path, spectype: str, wave: np.ndarray, basis: list[np.ndarray], z: np.ndarray) -> None:
    header = {"CRVAL1": wave[0], "CDELT1": wave[1] - wave[0], "RRTYPE": spectype, "RRIGM": "None", "VERSION": "0.0"}
    with fitsio.FITS(directory / f"rrtemplate-{spectype}-stub.fits", "rw", clobber=True) as hdus:
        hdus.write(np.array(basis), extname="BASIS_VECTORS", header=header)
        hdus.write(z, extname="REDSHIFTS")
