"""The network's input for one peak: the line, its surroundings, and the windows in which companions would fall.

Fluxes are in units of the noise and of the peak's height, so the network is independent of depth and calibration.
New features go at the end of their axis, where a stored model's weights are padded with zeros.
"""

from functools import cache
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from lae_plugin import constants as k
from lae_plugin.constants import C_KMS
from lae_plugin.detect.fast.likelihood_ratios import FAMILY_COUNT, HALF_WIDTH_PIXELS, compute_log_likelihood_deficits
from lae_plugin.detect.matched_filter import Peaks
from lae_plugin.detect.weighted_spectra import TINY, WeightedSpectra, get_constant, pixel_to_wave

CIV, CIII, MGII, OII, SII = map(fmean, (k.CIV, k.CIII, k.MGII, k.OII, k.SII))
OIII = k.OIII[1]
LYA_PEAK = k.LYA * (1 - k.DELTA_V_KMS / C_KMS)

# The peak's identification: the rest wavelengths of its companions.
NARROW_COMPANIONS = {
    LYA_PEAK: (fmean(k.NV), CIV, k.HEII, CIII, MGII),
    OII: (k.NEIII, k.HGAMMA, k.HBETA, k.OIII[0], OIII, k.HALPHA, SII),
    OIII: (OII, k.HBETA, k.OIII[0], k.HALPHA),
    k.OIII[0]: (OIII, k.HALPHA),
    k.HBETA: (k.CAII[0], k.HDELTA, k.HGAMMA, OIII, k.HALPHA),
    k.HGAMMA: (k.HBETA, OIII, k.HALPHA),
    k.HDELTA: (k.HGAMMA, k.HALPHA),
    k.CAII[0]: (k.HALPHA,),
    k.NEIII: (OII, OIII),
    k.NEV: (OIII,),
    MGII: (OII, OIII),
    CIII: (CIV, MGII, OII),
    k.HEII: (CIV, CIII),
    CIV: (k.LYA, k.HEII, CIII, MGII, OII),
    k.OVI[0]: (k.LYA,),
}
BROAD_COMPANIONS = {k.LYA: (fmean(k.SIIV), CIV, CIII), CIV: (k.LYA, CIII, MGII), CIII: (CIV, MGII)}
RED_COMPANIONS = {k.HALPHA: (OII, k.HBETA, OIII), k.HBETA: (OII,), SII: (k.HALPHA,), CIII: (k.LYA,)}
COMPANION_TABLES = (NARROW_COMPANIONS, 100), (BROAD_COMPANIONS, 500), (RED_COMPANIONS, 100)  # with km/s a bin
STELLAR_LINES = (*k.CAII, k.HDELTA, k.HGAMMA, k.HBETA)

COMPANION_COUNT = sum(len(lines) for table, _ in COMPANION_TABLES for lines in table.values())
COMPANION_BINS = 24
LONG_BINS = 2 * HALF_WIDTH_PIXELS + 1
CHANNEL_COUNT = 3
SCALAR_COUNT = 15 + FAMILY_COUNT
PEAK_RANK_INDEX = 3  # the scalar that compares a peak with the strongest one found, and so depends on the search
MAX_SIGNIFICANCE = 300.0  # a more significant peak is scaled down to this, since training holds few


class Features(NamedTuple):
    line: Tensor  # (peaks, LONG_BINS, channels): single pixels
    near: Tensor  # the same in bins of 250 km/s: the forest's break, N V, a broad base
    far: Tensor  # the same over the whole spectrum, shifted so that the peak is always in one bin
    companions: Tensor  # (peaks, COMPANION_COUNT, COMPANION_BINS, channels)
    scalars: Tensor  # (peaks, SCALAR_COUNT)


@cache
def _make_bin_edges(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return bin edges as ratios to the peak's wavelength. A companion's outer two bins measure its continuum."""
    half = COMPANION_BINS // 2
    steps = torch.tensor([-3.0 * half, *range(-half, half + 1), 3.0 * half])
    companions = [
        companion / line * torch.exp(steps * bin_kms / C_KMS)
        for table, bin_kms in COMPANION_TABLES
        for line, others in table.items()
        for companion in others
    ]
    steps = torch.arange(LONG_BINS + 1) - LONG_BINS / 2
    long = torch.stack([steps * 250, (steps + 16) * 4200]).div(C_KMS).exp()
    return torch.stack(companions).to(device), long.to(device)


def _make_channels(residual: Tensor, ivar: Tensor, noise: Tensor, height: Tensor) -> Tensor:
    """Return each bin's significance, its flux over the peak's height, and the significance of that height there."""
    weight = (ivar + TINY).sqrt_()
    chi = (residual / (weight * noise[:, None])).clamp_(-1e4, 1e4)
    visibility = (weight * (height / noise)[:, None]).clamp_(0, 1e4)
    relative = chi * visibility / (visibility**2 + 1)  # falls to 0 where the bin has no information
    channels = chi.new_empty(*chi.shape, CHANNEL_COUNT)  # `stack` along the last axis takes three times as long
    for index, values in enumerate([_compress(chi / 2), 2 * _compress(relative), 0.5 * visibility.log1p()]):
        channels[..., index] = values
    return channels


def _compress(values: Tensor) -> Tensor:
    """Linear near 0 and a square root beyond 1: several times cheaper than asinh."""
    return values * values.abs().add_(1).rsqrt_()


def extract_features(spectra: WeightedSpectra, peaks: Peaks) -> Features:
    """Compute the features of each peak from `spectra`, which hold all three arms."""
    wave = pixel_to_wave(peaks.pixel).float()
    companion_edges, long_edges = _make_bin_edges(wave.device)
    noise = peaks.excess_noise * (peaks.significance / MAX_SIGNIFICANCE).clamp(min=1)

    weighted, line_ivar = spectra.get_window(peaks.row, peaks.pixel, HALF_WIDTH_PIXELS)
    line_residual = weighted - line_ivar * peaks.continuum[:, None]
    long_residual, long_ivar = spectra.sum_bins(peaks.row, wave[:, None, None] * long_edges)
    weighted, ivar = spectra.sum_bins(peaks.row, wave[:, None, None] * companion_edges)
    continuum = (weighted[..., :1] + weighted[..., -1:]) / (ivar[..., :1] + ivar[..., -1:] + TINY)
    residuals = line_residual, long_residual.flatten(1), (weighted - ivar * continuum)[..., 1:-1].flatten(1)
    ivars = line_ivar, long_ivar.flatten(1), ivar[..., 1:-1].flatten(1)
    channels = _make_channels(torch.cat(residuals, 1), torch.cat(ivars, 1), noise, peaks.height)
    line, near, far, companions = channels.tensor_split([LONG_BINS, 2 * LONG_BINS, 3 * LONG_BINS], 1)

    deficits = compute_log_likelihood_deficits(line_residual / noise[:, None], line_ivar, wave)
    scalars = torch.cat([_compute_scalars(peaks, wave, len(spectra)), 0.5 * deficits.clamp(max=1e5).log1p()], 1)
    return Features(line, near, far, companions.unflatten(1, (COMPANION_COUNT, COMPANION_BINS)), scalars)


def _compute_scalars(peaks: Peaks, wave: Tensor, spectrum_count: int) -> Tensor:
    strongest = peaks.get_row_maximum(peaks.significance, spectrum_count)
    stellar_offset = (wave[:, None] / get_constant(STELLAR_LINES, wave.device) - 1).abs().amin(1) * C_KMS
    sky_offsets = wave[:, None] - get_constant(k.ATOMIC_SKY_LINES, wave.device)
    sky_offset = sky_offsets.gather(1, sky_offsets.abs().argmin(1, keepdim=True))[:, 0]
    sky_proximity = 1 / (1 + (sky_offset / 2.5) ** 4)
    scalars = [
        ((wave - 4600) / 500).clamp(max=2),
        peaks.significance.clamp(max=MAX_SIGNIFICANCE).log() - 2.5,
        12 / peaks.significance - 1,
        (strongest / peaks.significance).log().clamp(max=4),
        peaks.sigma.log() - 1,
        3 * peaks.excess_noise.log().clamp(max=2),
        torch.asinh(5 * peaks.continuum / peaks.height).clamp(-6, 6),
        1 / (1 + (stellar_offset / 300) ** 2),
        4 * (wave / 5500).log(),
        2 * sky_proximity,
        2 * sky_proximity * sky_offset,
        2 / (1 + ((wave - fmean(k.SKY_NI)) / 4) ** 4),
        *(10 * (peaks.scatter / peaks.excess_noise[:, None] - 1)).clamp(-4, 4).unbind(1),
    ]
    return torch.stack(scalars, 1)
