"""Spectra in memory whose content a test controls, drawn without the simulator."""

import numpy as np
from astropy.table import Table

from lae_plugin.constants import C_KMS, FWHM_PER_SIGMA, LYA
from lae_plugin.detect.grid import ARM_SLICES, ARM_WAVES, LSF_SIGMA, MERGED_WAVE, PIXEL, WAVE, ArraySpectra
from redrock_hooks.hookspecs import Batch
from redrock_hooks.io.coadd import Coadd

SIGMA = 0.4  # noise per pixel of `make_noise`
FWHM = 300.0  # km/s


def compute_z_lya(center):
    return np.asarray(center) / LYA - 1


def make_line(center, flux, blue_kms=80.0, red_kms=220.0, wave=WAVE):
    """A line with its peak at `center`, and a Gaussian of its own sigma on each side."""
    velocity = (wave / center - 1) * C_KMS
    shape = np.exp(-0.5 * np.minimum((velocity / np.where(velocity < 0, blue_kms, red_kms)) ** 2, 100))
    return flux * shape / (np.sqrt(np.pi / 2) * (blue_kms + red_kms) / C_KMS * center)


def make_lya_line(center, flux=40.0, fwhm=FWHM, blue_fraction=0.3):
    """A skewed line on WAVE, of intrinsic width `fwhm`, broadened by the instrument."""
    sigmas = 2 * fwhm / FWHM_PER_SIGMA * np.array([blue_fraction, 1 - blue_fraction])
    return make_line(center, flux, *np.hypot(sigmas, LSF_SIGMA / center * C_KMS))


def make_double_peak(center, flux=80.0):
    """A Lya line on WAVE with a blue peak, which no artifact resembles."""
    return make_lya_line(center, 0.8 * flux, 400) + make_lya_line(center * (1 - 600 / C_KMS), 0.2 * flux, 400, 0.7)


def make_gaussian_line(center, fwhm=FWHM):
    """Unit flux on MERGED_WAVE, a row for each center."""
    return make_line(np.reshape(center, (-1, 1)), 1, *[fwhm / FWHM_PER_SIGMA] * 2, MERGED_WAVE)


def make_lae(z, flux=50.0, ew=50.0, blue=0.0):
    """Lya of the given flux and rest EW on MERGED_WAVE, with a blue peak at -600 km/s and a continuum flat in f_nu."""
    peak = LYA * (1 + np.reshape(z, (-1, 1)))
    profile = (make_gaussian_line(peak) + blue * make_gaussian_line(peak * (1 - 600 / C_KMS))) / (1 + blue)
    trough = np.where(abs(MERGED_WAVE / peak - 1) < 2000 / C_KMS, 0.7, 1)
    return flux * (profile + trough * (MERGED_WAVE / peak) ** -2 / (ew * peak / LYA))


def add_noise(flux, sigma, seed=0):
    """`flux` with white noise, and its ivar."""
    return flux + sigma * np.random.default_rng(seed).standard_normal(flux.shape, "f4"), np.full(flux.shape, sigma**-2)


def make_noise(count, seed=0):
    """Flux and ivar on WAVE of faint targets with no lines."""
    return tuple(image.astype("f4") for image in add_noise(np.full((count, WAVE.size), 0.1), SIGMA, seed))


def make_noisy_spectra(*fluxes, seed=0, sigma=0.5):
    """The detector's input, from noiseless spectra on WAVE."""
    flux = np.array(fluxes) + sigma * np.random.default_rng(seed).normal(size=(len(fluxes), WAVE.size))
    return ArraySpectra(flux.astype("f4"), np.full(flux.shape, sigma**-2, "f4"))


def to_array_spectra(examples):
    """The detector's input, from the simulator's output."""
    return ArraySpectra(examples.flux.numpy(), examples.ivar.numpy())


def make_desispec_spectra(flux, ivar, arms="BRZ", resolution=False, mask=None, **columns):
    """A desispec Spectra, from images on WAVE. Its fibermap holds TARGETID and `columns` only."""
    from desispec.spectra import Spectra  # slow to import

    def split_arms(pixels):
        return {arm.lower(): pixels[..., ARM_SLICES[arm]] for arm in arms}

    # Asymmetric and wavelength-dependent, so that a transposed or shifted matrix fails a test.
    kernel = np.exp(-0.5 * ((np.arange(-5, 6)[:, None] - 0.2) * PIXEL / (0.55 + WAVE / 4e4)) ** 2)
    return Spectra(
        bands=list(arms.lower()),
        wave={arm.lower(): ARM_WAVES[arm] for arm in arms},
        flux=split_arms(flux),
        ivar=split_arms(ivar),
        mask=None if mask is None else split_arms(mask),
        resolution_data=split_arms(np.tile(kernel / kernel.sum(axis=0), (len(flux), 1, 1))) if resolution else None,
        fibermap=Table({"TARGETID": 1000 + np.arange(len(flux))} | columns),
        single=True,
    )


def make_batch(spectra, **redshifts):
    """The host's Batch of a desispec Spectra, with these columns of REDSHIFTS, if any."""
    rows = Table(redshifts).as_array() if redshifts else None
    return Batch(Coadd.from_desispec(spectra), rows, np.zeros(spectra.num_spectra(), bool))
