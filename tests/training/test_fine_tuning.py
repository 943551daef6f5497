import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from lae_plugin.detect.fast.detector import FastDetector
from lae_plugin.detect.grid import ArraySpectra
from lae_plugin.detect.model_io import load_network
from lae_plugin.detect.prior import make_priors
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.batches import BatchSource
from lae_plugin.training.fine_tuning import FineTuningBatches, augment_spectra, compute_fine_tuning_loss
from lae_plugin.training.loop import run_training_loop
from lae_plugin.training.simulator import simulate


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("lae_plugin.training.batches.SIMULATION_BLOCK_SIZES", {"cpu": 48})
    monkeypatch.setattr("lae_plugin.training.fine_tuning.MAX_COPY_COUNT", 2)


@pytest.fixture(scope="module")
def laes():
    spectra = simulate(60, 0, lae_rate=1)
    return spectra[spectra.snr > 6]


def make_batches(network, spectra, lae_rate=0.5):
    source = BatchSource(32, 0, torch.device("cpu"), lae_rate, spectra, None)
    return FineTuningBatches(source, network, make_priors(len(spectra), 0.6))


def classify(network, spectra):
    detector = FastDetector(network, torch.device("cpu"))
    return detector.classify(ArraySpectra(spectra.flux.numpy(), spectra.ivar.numpy()), make_priors(len(spectra), 0.6))


def test_a_rejected_line_is_unlearned_and_other_laes_are_kept(laes):
    network = load_network("fast")
    found = laes[torch.from_numpy(classify(network, laes)["P_LAE"] > 0.9)]
    rejected = replace(found[:1], source_class=torch.tensor([SourceClass.NOT_LAE]), z_lya=torch.tensor([np.nan]))
    run_training_loop(network, compute_fine_tuning_loss, make_batches(network, rejected), 40, 4e-4)
    is_called = classify(network, found)["CLASS"] == "LAE"
    assert not is_called[0]
    assert is_called[1:].mean() > 0.8


def test_a_batch_depends_on_its_step_alone_and_the_reference_on_the_initial_weights(laes):
    network = load_network("fast")
    expected, batches = make_batches(copy.deepcopy(network), laes[:4])(13), make_batches(network, laes[:4])
    run_training_loop(network, compute_fine_tuning_loss, batches, 2, 1e-2)
    torch.testing.assert_close(batches(13), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("lae_rate", [0.5, None])
def test_labels_without_a_peak_give_a_finite_loss(laes, lae_rate):
    network, blank = load_network("fast"), replace(laes[:2], ivar=0 * laes.ivar[:2])
    assert compute_fine_tuning_loss(network, make_batches(network, blank, lae_rate)(0)).isfinite()


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_states_its_noise_and_its_lines_redshift(laes, seed):
    generator, network = torch.Generator().manual_seed(seed), load_network("fast")
    noise = replace(laes, flux=torch.randn(laes.flux.shape, generator=generator), ivar=torch.ones_like(laes.ivar))
    noisier, shifted = augment_spectra(noise, generator), augment_spectra(laes, generator)
    assert (noisier.flux.square() * noisier.ivar).mean(1).numpy() == pytest.approx(1, abs=0.08)
    errors = [classify(network, spectra)["Z_LYA"] - spectra.z_lya.numpy() for spectra in (laes, shifted)]
    assert abs(np.nanmedian(errors[1] - errors[0])) < 2e-4  # a third of a pixel
