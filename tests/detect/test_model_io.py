import numpy as np
import pytest
import torch

from lae_plugin.detect.loading import load_detector
from lae_plugin.detect.model_io import load_network, pack_network
from lae_plugin.detect.model_paths import ModelError, find_model_path
from lae_plugin.detect.paper.network import PIXEL_COUNT, PaperNetwork
from lae_plugin.detect.prior import make_priors
from tests.support.spectra import make_line, make_noisy_spectra


def test_the_papers_network_has_the_sizes_of_its_figure():
    network, x, sizes = PaperNetwork().eval(), torch.zeros(1, 1, PIXEL_COUNT), []
    for layer in network.finder:
        x = layer(x)
        if isinstance(layer, torch.nn.MaxPool1d):
            sizes.append(tuple(x.shape[1:]))
    assert sizes == [(64, 609), (128, 304), (256, 152), (512, 76)]
    assert [output.shape for output in network(torch.zeros(2, PIXEL_COUNT))] == [(2, 76), (2, 97)]


def test_a_model_searches_only_the_range_that_it_was_trained_on(tmp_path):
    network = load_network("fast")
    network.wave_range = (4000.0, 6200.0)
    (tmp_path / "narrow").write_bytes(pack_network(network, {}))
    spectra = make_noisy_spectra(make_line(3800, 90), make_line(6000, 90), make_line(7000, 90))
    predictions = load_detector(tmp_path / "narrow").classify(spectra, make_priors(3, z_range=(1.97, 6)))
    assert list(np.isfinite(predictions["Z_LYA"])) == [False, True, False]


@pytest.mark.parametrize("seed", range(12))
def test_a_corrupt_model_is_rejected_by_name(tmp_path, seed):
    rng, data = np.random.default_rng(seed), bytearray(find_model_path("fast").read_bytes())
    offset = rng.integers(6000 if seed % 2 else len(data))
    data[offset] ^= 1 << rng.integers(8)
    (tmp_path / "corrupt").write_bytes(data if seed % 3 else data[:offset])
    with pytest.raises(ModelError, match="corrupt"):
        load_network(tmp_path / "corrupt")


def test_a_pickle_is_not_a_model(tmp_path):
    torch.save(load_network("fast").state_dict(), tmp_path / "model.pt")
    with pytest.raises(ModelError, match="not a redrock-lae model"):
        load_network(tmp_path / "model.pt")
