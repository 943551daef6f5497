import pytest
import torch

from lae_plugin.detect.model_io import build_network
from lae_plugin.detect.paper.network import PaperNetwork, PaperNetworkConfig
from lae_plugin.detect.prior import make_priors
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training import loop
from lae_plugin.training.labeled_peaks import extract_user_peaks
from lae_plugin.training.losses import compute_fast_loss, compute_paper_loss, compute_paper_outputs
from redrock_hooks.errors import UsageError

NETWORKS = {
    "fast": (lambda: build_network("fast"), compute_fast_loss),
    "paper": (lambda: PaperNetwork(PaperNetworkConfig(channel_factor=2, width=32)), compute_paper_loss),
}


@pytest.fixture(scope="module")
def batches(sample):
    """Six batches for each model, and their union."""
    spectra, indices = sample[:96], torch.arange(96).split(16)
    peaks = extract_user_peaks(spectra, make_priors(96, 0.5), build_network("fast"), torch.device("cpu"))
    return {
        "fast": ([peaks.select(rows % peaks.peak_count) for rows in indices], peaks),
        "paper": ([spectra[rows] for rows in indices], spectra),
    }


def run(model, batches, **options):
    torch.manual_seed(0)
    build, objective = NETWORKS[model]
    network = build()
    loop.run_training_loop(network, objective, batches[model][0].__getitem__, 6, 1e-3, **options)
    return network


@pytest.mark.parametrize("model", NETWORKS)
def test_an_interrupted_run_ends_with_the_same_weights(model, batches, tmp_path, monkeypatch):
    def interrupt(step):
        if step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    checkpoint, steps = loop.Checkpoint(tmp_path / "state", {"seed": 0}), []
    with pytest.raises(KeyboardInterrupt):
        run(model, batches, checkpoint=checkpoint, after_step=interrupt)
    with pytest.raises(UsageError, match="other settings"):
        run(model, batches, checkpoint=loop.Checkpoint(checkpoint.path, {"seed": 1}))
    resumed = run(model, batches, checkpoint=checkpoint, after_step=steps.append)
    assert steps == [4, 5, 6]
    torch.testing.assert_close(resumed.state_dict(), run(model, batches).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model", NETWORKS)
def test_training_lowers_the_loss(model, batches):
    build, objective = NETWORKS[model]
    torch.manual_seed(0)
    assert objective(build(), batches[model][1]) > objective(run(model, batches), batches[model][1])


def test_a_batch_without_a_peak_has_no_gradient(batches):
    network = build_network("fast")
    compute_fast_loss(network, batches["fast"][1].select(torch.arange(0))).backward()
    assert all(not parameter.grad.any() for parameter in network.parameters())


def test_the_papers_second_loss_counts_for_laes_alone(sample):
    network, batch = NETWORKS["paper"][0]().eval(), sample[:32]
    _, bce, mse = compute_paper_outputs(network, batch)
    lae = batch.source_class == SourceClass.LAE
    assert not mse[~lae].any()
    expected = (bce[~lae].sum() + ((bce + 4.5 * mse) / 5.5)[lae].sum()) / 32
    assert compute_paper_loss(network, batch).item() == pytest.approx(expected.item())
