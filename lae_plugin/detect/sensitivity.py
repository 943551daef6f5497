"""The depth of each spectrum: whether it has data to search, and the faintest LAE that it would show."""

import math

import torch
from torch import Tensor

from lae_plugin.constants import C_KMS
from lae_plugin.detect.chunks import Chunk
from lae_plugin.detect.grid import PIXEL
from lae_plugin.detect.weighted_spectra import BLOCK, TINY, pixel_to_wave

MIN_COVERAGE = 0.1  # of the search range
# The Gaussian that has a typical LAE's matched-filter significance at the same flux, wings and blue peak included.
# It narrows with wavelength, as the intergalactic medium removes the blue peak and the resolution improves.
EQUIVALENT_SIGMA_KMS, REFERENCE_WAVE, SIGMA_WAVE_POWER = 230.0, 4600.0, -0.2


def estimate_sensitivity(chunk: Chunk) -> tuple[Tensor, Tensor]:
    """Return whether each spectrum lacks data, and the flux of a typical LAE of unit significance in it.

    The flux, in 1e-17 erg/s/cm2, is the geometric mean over the pixels with data where the LAE is expected.
    """
    search, priors = chunk.search, chunk.priors
    centers = BLOCK * torch.arange(search.block_ivar.shape[1], device=priors.rate.device) + BLOCK // 2
    wave, has_data, margin = pixel_to_wave(centers).float(), search.block_ivar > 0, BLOCK * PIXEL / 2

    def find_blocks(low: Tensor, high: Tensor) -> Tensor:
        return (wave >= low[:, None] - margin) & (wave <= high[:, None] + margin)

    is_searched = find_blocks(priors.search_min, priors.search_max)
    lacks_data = (has_data & is_searched).sum(1) < MIN_COVERAGE * is_searched.sum(1)
    lacks_data |= search.scatter.amax((1, 2)) == 0

    noise = search.expand_excess_noise(BLOCK)
    sigma_kms = EQUIVALENT_SIGMA_KMS * (wave / REFERENCE_WAVE) ** SIGMA_WAVE_POWER
    line_width = 2 * math.sqrt(math.pi) * wave * sigma_kms / C_KMS
    log_flux = (noise * (line_width * PIXEL * BLOCK / (search.block_ivar + TINY)).sqrt()).log()
    is_expected = has_data & find_blocks(priors.expected_min, priors.expected_max)
    return lacks_data, ((log_flux * is_expected).sum(1) / is_expected.sum(1)).exp()
