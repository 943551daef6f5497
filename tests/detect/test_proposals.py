import numpy as np
import pytest
import torch

from lae_plugin.constants import CIV, HBETA, LYA, NEIII, OIII
from lae_plugin.detect.chunks import read_chunks
from lae_plugin.detect.fast.network import MIN_SIGNIFICANCE, WAVE_RANGE
from lae_plugin.detect.fast.proposals import propose_peaks
from lae_plugin.detect.prior import make_priors
from lae_plugin.detect.weighted_spectra import pixel_to_wave
from tests.support.spectra import make_line, make_noisy_spectra

OII_WAVE = 3728.5


@pytest.mark.parametrize(
    ("fluxes", "expected_waves"),
    [
        pytest.param({1.1 * OIII[1]: 60, 1.1 * OII_WAVE: 30, 1.1 * HBETA: 20}, [1.1 * OIII[1]], id="[O III]"),
        pytest.param({1.2 * OII_WAVE: 60, 1.2 * NEIII: 20}, [1.2 * OII_WAVE], id="[O II]"),
        pytest.param({1.2 * OII_WAVE: 60, 1.2 * NEIII + 8: 20}, [1.2 * OII_WAVE, 1.2 * NEIII + 8], id="a blend"),
        pytest.param({3.3 * CIV[0]: 60, 3.3 * LYA: 30}, [3.3 * LYA, 3.3 * CIV[0]], id="Lya weaker than C IV"),
        pytest.param({1.2 * OII_WAVE: 5.5, 1.2 * NEIII: 7}, [1.2 * OII_WAVE, 1.2 * NEIII], id="two faint lines"),
    ],
)
def test_only_the_nebular_companions_of_a_strong_line_are_dropped(fluxes, expected_waves):
    spectra = make_noisy_spectra(sum(make_line(wave, flux, 80, 80) for wave, flux in fluxes.items()))
    (chunk,) = read_chunks(spectra, make_priors(1), WAVE_RANGE, torch.device("cpu"))
    waves = pixel_to_wave(propose_peaks(chunk, MIN_SIGNIFICANCE).pixel)
    assert np.sort(waves) == pytest.approx(expected_waves, abs=1.5)
