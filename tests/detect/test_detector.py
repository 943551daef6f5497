from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lae_plugin.constants import C_KMS, CIV, HALPHA, HEII, LYA, OII, OIII
from lae_plugin.detect import chunks
from lae_plugin.detect.grid import ARM_SLICES, WAVE, ArraySpectra
from lae_plugin.detect.loading import load_detector
from lae_plugin.detect.prior import make_priors
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.detect.verdicts import Flag
from redrock_hooks.errors import InputError
from tests.support.spectra import make_line, make_noisy_spectra, to_array_spectra


def test_simulated_laes_are_found_and_their_contaminants_are_not(fast, sample):
    predictions = fast.classify(to_array_spectra(sample))
    is_lae, called = sample.source_class.numpy() == SourceClass.LAE, predictions["CLASS"] == "LAE"
    bright = is_lae & (sample.snr.numpy() > 5)
    assert called[bright].mean() > 0.9
    assert called[~is_lae].mean() < 0.01
    np.testing.assert_array_equal(called, predictions["P_LAE"] > 0.5)
    found = predictions[bright & called]
    pulls = (found["Z_LYA"] - sample.z_lya.numpy()[bright & called]) / found["Z_LYA_ERR"]
    assert 0.7 < np.std(pulls) < 1.4
    assert np.median(found["FLUX"] / sample.line_flux.numpy()[bright & called]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("model", ["fast", "paper"])
def test_a_single_skewed_line_is_lya_and_with_civ_an_agn(model, request):
    lya = make_line(4400, 150)
    spectra = make_noisy_spectra(lya, lya + make_line(4400 * CIV[0] / LYA, 60, 300, 300), 0 * lya)
    predictions = request.getfixturevalue(model).classify(spectra)
    assert predictions["CLASS"][0] == "LAE"
    assert predictions["CLASS"][1] in {"fast": ["AGN"], "paper": ["AGN", "OTHER"]}[model]
    assert predictions["CLASS"][2] == "NONE"
    assert LYA * (1 + predictions["Z_LYA"][0]) == pytest.approx(4400, abs=4400 * 80 / C_KMS)
    assert predictions["FLUX"][0] == pytest.approx(150, abs=4 * float(predictions["FLUX_ERR"][0]))


def test_companions_in_the_red_arms_identify_an_oii_emitter(fast):
    blend = make_line(5000, 25, 140, 140)
    companions = sum(make_line(5000 * rest / OII[1], 30, 80, 80) for rest in (OIII[1], HALPHA))
    assert list(fast.classify(make_noisy_spectra(blend, blend + companions), make_priors(2, 0.1))["CLASS"]) == [
        "LAE",
        "OTHER",
    ]


def test_the_papers_veto_removes_civ_that_has_heii_beside_it(paper):
    prediction = paper.classify(
        make_noisy_spectra(make_line(4400, 150) + make_line(4400 * HEII / CIV[0], 25, 500, 500)), threshold=0.01
    )[0]
    assert (prediction["CLASS"], prediction["P_LAE"]) == ("OTHER", 0)
    assert prediction["FLAGS"] & Flag.WRONG_LINE


def test_a_higher_rate_raises_every_probability(fast, sample):
    low, high = (
        fast.classify(to_array_spectra(sample[:200]), make_priors(200, rate), threshold=0.01)["P_LAE"]
        for rate in (0.01, 0.5)
    )
    uncertain = (low > 0.01) & (low < 0.9)
    assert uncertain.any()
    assert np.all(high[uncertain] > low[uncertain])


def test_a_prediction_does_not_depend_on_its_neighbors(fast, sample, monkeypatch):
    together = fast.classify(to_array_spectra(sample[:60]))
    monkeypatch.setitem(chunks.CHUNK_SIZES, "cpu", 7)
    separate = fast.classify(to_array_spectra(sample[:60]))
    np.testing.assert_array_equal(separate["CLASS"], together["CLASS"])
    np.testing.assert_allclose(separate["Z_LYA"], together["Z_LYA"], atol=0.1 / C_KMS, rtol=0)


@given(st.floats(1e-3, 1e3))
def test_the_units_of_flux_do_not_matter(fast, scale):
    spectra = make_noisy_spectra(make_line(4700, 20))
    plain, scaled = fast.classify(spectra), fast.classify(ArraySpectra(spectra.flux * scale, spectra.ivar / scale**2))
    assert scaled["P_LAE"] == pytest.approx(plain["P_LAE"], abs=1e-3)
    assert scaled["FLUX"] == pytest.approx(plain["FLUX"] * scale, rel=1e-3)


@given(
    st.integers(0, 2600),
    st.sampled_from([1, 2, 40, 3000]),
    st.sampled_from(["flux", "ivar"]),
    st.sampled_from([np.nan, np.inf, -np.inf, -1e4, 1e4, 1e30, 0]),
)
def test_corrupt_values_make_no_lae(fast, start, length, column, value):
    spectra = make_noisy_spectra(np.full(WAVE.size, 0.2), seed=start)
    getattr(spectra, column)[0, start : start + length] = value
    prediction = fast.classify(spectra)[0]
    assert prediction["CLASS"] not in ("LAE", "AGN")
    assert 0 <= prediction["P_LAE"] <= 0.5


def test_flux_under_a_mask_is_never_seen(fast):
    clean, corrupt = make_noisy_spectra(make_line(4500, 60)), make_noisy_spectra(make_line(4500, 60))
    for spectra in clean, corrupt:
        spectra.ivar[0, 1125] = 0
    corrupt.flux[0, 1125] = 1e6
    assert fast.classify(corrupt).tobytes() == fast.classify(clean).tobytes()
    assert fast.classify(corrupt)["FLAGS"] == Flag.MASKED_LINE


def test_missing_data_are_flagged(fast):
    spectra = make_noisy_spectra(*[make_line(4500, 150)] * 3)
    spectra.ivar[0, ARM_SLICES["B"]] = spectra.flux[1] = spectra.ivar[2, ARM_SLICES["Z"]] = 0
    predictions = fast.classify(spectra)
    assert list(predictions["CLASS"]) == ["SKIPPED", "SKIPPED", "LAE"]
    assert list(predictions["FLAGS"]) == [Flag.NO_DATA, Flag.NO_DATA, Flag.MISSING_ARM]


class RecordingSpectra:
    def __init__(self, spectra, transform):
        self.spectra, self.transform, self.reads = spectra, transform, []

    def __len__(self):
        return len(self.spectra)

    def arm(self, name, rows=None):
        arm = self.spectra.arm(name, rows)
        self.reads.append((name, len(arm.flux)))
        return self.transform(arm)


def test_red_arms_are_read_only_for_spectra_with_a_line(fast):
    spectra = RecordingSpectra(make_noisy_spectra(make_line(4500, 60), *np.zeros((9, WAVE.size))), lambda arm: arm)
    fast.classify(spectra)
    assert spectra.reads == [("B", 10), ("R", 1), ("Z", 1)]


def test_a_trimmed_arm_is_placed_on_the_grid_and_another_grid_is_rejected(fast):
    spectra = make_noisy_spectra(make_line(4500, 90))
    trimmed = RecordingSpectra(spectra, lambda arm: type(arm)(*(values[..., 30:-30] for values in arm)))
    assert fast.classify(trimmed)["Z_LYA"] == pytest.approx(fast.classify(spectra)["Z_LYA"], abs=1e-4)
    with pytest.raises(InputError, match="B arm"):
        fast.classify(
            RecordingSpectra(spectra, lambda arm: SimpleNamespace(**arm._asdict() | {"wave": arm.wave * 1.001}))
        )


def test_no_spectra_give_no_rows(fast, sample):
    assert len(fast.classify(to_array_spectra(sample[:0]))) == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("model", ["fast", "paper"])
def test_a_gpu_gives_the_predictions_of_the_cpu(model, sample):
    priors = make_priors(len(sample))
    priors[::2] = make_priors(1, 0.6, (1.97, 6.0))
    cpu, gpu = (load_detector(model, device).classify(to_array_spectra(sample), priors) for device in ("cpu", "cuda"))
    is_decided = abs(cpu["P_LAE"] - 0.5) > 0.001
    np.testing.assert_array_equal(gpu["CLASS"][is_decided], cpu["CLASS"][is_decided])
    found = cpu["CLASS"] == "LAE"
    np.testing.assert_allclose(gpu["Z_LYA"][found], cpu["Z_LYA"][found], atol=3 / C_KMS, rtol=0)
