"""`rrlae train`: read the user's spectra, train, and test on the held-out ones."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.table import Table

from lae_plugin.common.overwrite import check_output
from lae_plugin.common.statistics import Metrics
from lae_plugin.common.validation import check_range, check_seed
from lae_plugin.detect.grid import ArraySpectra
from lae_plugin.detect.loading import load_detector
from lae_plugin.detect.model_io import get_architecture, load_network
from lae_plugin.detect.model_paths import SHIPPED_MODELS, find_model_path
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.pipeline.priors import load_priors
from lae_plugin.settings import Settings
from lae_plugin.training.dataset import TrainingDataset, override_priors, read_dataset
from lae_plugin.training.evaluate.run import check_evaluation_directory, write_evaluation
from lae_plugin.training.labels import is_selected_by_detector
from lae_plugin.training.metrics import compute_mean_rate, score
from lae_plugin.training.trainer import train_network
from redrock_hooks.driver.discovery import find_coadds
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.parallel.resources import choose_device

log = logging.getLogger(__name__)

TRAINING_PARTS = "train", "validation"


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train_model`.

    Attributes
    ----------
    test : dict or None
        The new model's metrics (`metrics.score`) on the held-out labels, if there are any.
    test_before : dict or None
        The same for the initial model, if there is one.
    test_directory : Path or None
        Where `test` was written, with its plots.
    failures : sequence of str
        A message for each coadd that could not be read, and was excluded.
    """

    test: Metrics | None = None
    test_before: Metrics | None = None
    test_directory: Path | None = None
    failures: Sequence[str] = ()


def train_model(
    output: Path | str,
    inputs: Sequence[Path | str] = (),
    labels: Path | str | None = None,
    *,
    model: str | None = None,
    init: Path | str | None = None,
    from_scratch: bool = False,
    simulated: bool = True,
    sky: bool = False,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    rate: float | None = None,
    priors: Path | str | Table | None = None,
    z_range: tuple[float, float] | None = None,
    overwrite: bool = False,
) -> TrainingResult:
    """Train or fine-tune a model. The same call resumes an interrupted run.

    Parameters
    ----------
    output : path
        The ``.safetensors`` file to write.
    inputs : sequence of paths
        Coadds, productions, or output directories of `rrlae run`. With none, only the simulator is used.
    labels : path, optional
        A table that `labels.read_labels` reads. 15% of its targets are held out for the test.
    model : {"fast", "paper"}, optional
        The architecture; by default that of `init`, or ``fast``.
    init : path or str, optional
        The initial weights. Given `inputs`, the default is the shipped model.
    from_scratch : bool
        Start from random weights, even with `inputs`.
    simulated : bool
        Mix simulated spectra with the labeled ones.
    sky : bool
        Use the sky fibers of `inputs` as non-LAEs and as noise. Implied by `inputs` without `labels`.
    steps, batch_size : int, optional
        By default, those of the architecture's training configuration.
    seed : int
        The random seed.
    device : str
        ``cpu``, ``cuda`` or ``cuda:N``.
    rate, priors, z_range : optional
        The `Settings` with which the model will be used, for training on the labels and for the test. By default
        each spectrum has those in the sidecar beside its coadd, or else a survey's.
    overwrite : bool
        Replace `output` if it exists.

    Returns
    -------
    TrainingResult

    Raises
    ------
    UsageError
        If the parameters are out of range or contradict each other.
    InputError
        If the labels or the spectra are unusable, or training diverges.
    """
    output, device = Path(output), choose_device(device)
    if not inputs and (labels is not None or sky):
        raise UsageError("labels and sky fibers need the coadds that hold their spectra")
    if labels is None and not simulated:
        raise UsageError("without the simulator, training needs labels")
    for name, count in ("steps", steps), ("batch_size", batch_size):
        if count is not None:
            check_range(name, count, 1)
    check_seed(seed)
    if labels is None and any(value is not None for value in (rate, priors, z_range)):
        raise UsageError("rate, priors and z_range describe the labeled spectra, and need labels")
    Settings(rate=Settings.rate if rate is None else rate, z_range=z_range or Settings.z_range)  # validates them
    model, init = _resolve_initial_model(model, init, from_scratch, fine_tune=bool(inputs))
    sources = [path for files in find_coadds(inputs) for path in (files.coadd, files.redrock)]
    check_output(output, *sources, labels, priors, init and find_model_path(init), overwrite=overwrite)
    if not inputs:
        train_network(model, output, None, None, init, True, steps, seed, device, batch_size)
        return TrainingResult()

    test_directory = output.with_name(f"{output.stem}-test")
    if labels is not None:
        check_evaluation_directory(test_directory)
    prior_table = load_priors(priors)
    dataset = read_dataset(inputs, labels, sky or labels is None, seed)
    override_priors(dataset.truth, rate, prior_table, z_range)
    if labels is not None:
        _log_settings(dataset.truth, is_specified=any(value is not None for value in (rate, priors, z_range)))
    labeled, sky_count = dataset.get_split(*TRAINING_PARTS), len(dataset.sky or ())
    if labeled is None and not sky_count:
        raise InputError(f"{inputs[0]}: nothing to train on, as there are neither labels nor sky fibers")
    lae_count = int((labeled.source_class == SourceClass.LAE).sum()) if labeled else 0
    non_lae_count = len(labeled or ()) - lae_count
    if not simulated and not (lae_count and non_lae_count + sky_count):
        raise InputError(f"{labels}: without the simulator, the labels must hold both LAEs and non-LAEs")
    log.info("Training on %d LAEs, %d non-LAEs and %d sky fibers", lae_count, non_lae_count, sky_count)
    label_priors = dataset.get_priors(*TRAINING_PARTS)
    train_network(model, output, labeled, dataset.sky, init, simulated, steps, seed, device, batch_size, label_priors)

    before = None if init is None else score_held_out(init, dataset, device)
    test = score_held_out(output, dataset, device, before["selected_by_detector"] if before else None)
    if test is None:
        return TrainingResult(failures=dataset.failures)
    write_evaluation(test, test_directory)
    return TrainingResult(test, before, test_directory, dataset.failures)


def score_held_out(
    model: Path | str, dataset: TrainingDataset, device: str, selected_by_detector: bool | None = None
) -> Metrics | None:
    """The metrics of `model` on the test part of `dataset`, if it has one, with its priors and threshold."""
    test = dataset.get_split("test")
    if test is None:
        return None
    truth, priors = dataset.truth[dataset.truth["PART"] == "test"], dataset.get_priors("test")
    rate, threshold = compute_mean_rate(truth), float(np.median(truth["THRESHOLD"]))
    spectra = ArraySpectra(test.flux.numpy(), test.ivar.numpy())
    predictions = load_detector(model, device).classify(spectra, priors, threshold)
    if selected_by_detector is None:
        selected_by_detector = is_selected_by_detector(truth, predictions)
    metrics = score(truth, predictions, rate, rate, selected_by_detector)
    return {"model": str(model), "threshold": threshold, **metrics, "targetids": truth["TARGETID"].tolist()}


def _log_settings(truth: Table, is_specified: bool) -> None:
    message = "Using rate %g and z = %.2f-%.2f; %d of %d labeled spectra have a redshift prior"
    prior_count = np.sum(truth["PRIOR_FUNCTION"] != "")
    log.info(message, compute_mean_rate(truth), truth["Z_MIN"].min(), truth["Z_MAX"].max(), prior_count, len(truth))
    if not is_specified and not truth["FROM_RUN"].all():
        log.warning(
            "Those are a survey's. For another run's, give its output directory as INPUT, or --rate and --priors"
        )
    is_unsearched = (truth["Z_LYA"] < truth["Z_MIN"]) | (truth["Z_LYA"] > truth["Z_MAX"])
    if count := np.sum(is_unsearched & (truth["KIND"] == "LAE")):
        log.warning(
            "%d labeled LAEs lie outside their search range, and cannot be learned or found: use --z-range", count
        )


def _resolve_initial_model(
    model: str | None, init: Path | str | None, from_scratch: bool, fine_tune: bool
) -> tuple[str, Path | str | None]:
    """The architecture, and the model that supplies the initial weights."""
    if model not in (None, *SHIPPED_MODELS):
        raise UsageError(f"model must be {' or '.join(SHIPPED_MODELS)}, got {model!r}; pass a model file as init")
    if from_scratch and init is not None:
        raise UsageError(f"from_scratch and init cannot both be set, got init={init}")
    if init is None and (from_scratch or not fine_tune):
        return model or "fast", None
    init = init or model or "fast"
    architecture = get_architecture(load_network(init))
    if model not in (None, architecture):
        raise UsageError(f"{init} is a {architecture} model, not a {model} one")
    return architecture, init
