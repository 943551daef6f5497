import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lae_plugin.constants import C_KMS, LYA, MAX_Z_RANGE
from lae_plugin.detect.grid import ARM_SLICES, MERGED_WAVE, PIXEL
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.labeled_spectra import LabeledSpectra
from lae_plugin.training.simulator import FILTER_WIDTH, lya, simulate
from lae_plugin.training.simulator.population import POPULATIONS
from lae_plugin.training.simulator.sampling import BatchSampler


@settings(max_examples=8)
@given(st.integers(1, 20), st.integers(0, 2**32))
def test_a_seed_gives_one_finite_sample(count, seed):
    first, second = simulate(count, seed), simulate(count, seed)
    assert len(first) == count
    assert torch.equal(first.flux, second.flux)
    assert first.flux.isfinite().all()
    assert (first.ivar >= 0).all()


def test_every_class_is_drawn_and_only_lya_has_a_lya_redshift(sample):
    assert set(sample.source_class.tolist()) == set(POPULATIONS)
    assert torch.equal(sample.z_lya.isfinite(), sample.source_class <= SourceClass.AGN)


def test_sky_fibers_scatter_as_their_errors_say():
    sky = simulate(40, 0, lae_rate=0, class_fractions={SourceClass.SKY: 1})
    assert (sky.flux * sky.ivar.sqrt())[:, ARM_SLICES["B"]].std(1).median() == pytest.approx(1, abs=0.1)


def test_a_profile_has_unit_flux_and_peaks_at_its_redshift():
    sampler = BatchSampler(200, torch.Generator().manual_seed(0))
    z_lya, fwhm = sampler.uniform(2.1, 6), sampler.log_uniform(100, 800)
    flux = lya.observe_profiles(*lya.draw_galaxy_profiles(sampler, fwhm, z_lya), z_lya, 0.66).flux.numpy()
    np.testing.assert_allclose(PIXEL * flux.sum(1), 1, rtol=0.01)
    velocity = (MERGED_WAVE[flux.argmax(1)] / (LYA * (1 + z_lya[:, 0].numpy())) - 1) * C_KMS
    assert np.mean(abs(velocity) < 60) > 0.9  # in the others the blue peak is the higher


def test_depth_changes_the_noise_and_not_the_sources():
    shallow, deep = (simulate(30, 1, lae_rate=1, depth=depth) for depth in (1, 4))
    torch.testing.assert_close(deep.line_flux, shallow.line_flux)
    torch.testing.assert_close(deep.snr, 2 * shallow.snr)
    assert (deep.ivar / shallow.ivar).nanmedian() == pytest.approx(4, rel=0.05)


def test_a_pilot_programs_lines_lie_in_their_own_filters():
    centers = np.random.default_rng(0).uniform(4000, 8200, 100)
    spectra = simulate(100, 2, lae_rate=1, z_range=MAX_Z_RANGE, filter_centers=centers)
    assert np.mean(abs(LYA * (1 + spectra.z_lya.numpy()) - centers) <= FILTER_WIDTH / 2) > 0.9


def test_a_users_sky_becomes_the_noise_of_half_the_spectra():
    blank = simulate(1, 0)
    sky = LabeledSpectra(**vars(blank) | {"ivar": blank.ivar.index_fill(1, torch.arange(6000, 6500), 0)})
    assert 30 < (simulate(100, 1, backgrounds=sky).ivar[:, 6000:6500] == 0).all(1).sum() < 70
