"""The paper's search for its network's hyperparameters, in four stages (Appendix B)."""

import json
import logging
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from lae_plugin.common.validation import check_range, check_seed
from lae_plugin.constants import TUNE_EPOCHS, TUNE_SPECTRA, TUNE_TRIALS
from lae_plugin.detect.model_io import pack_network
from lae_plugin.detect.paper.network import PaperNetwork
from lae_plugin.detect.source_classes import SourceClass
from lae_plugin.training.batches import SIMULATION_BLOCK_SIZES
from lae_plugin.training.dataset import MAX_LABELED, TrainingDataset, make_unlabeled_truth, read_dataset, split_by_group
from lae_plugin.training.evaluate.run import check_evaluation_directory, write_evaluation
from lae_plugin.training.labeled_spectra import LabeledSpectra
from lae_plugin.training.mock import make_truth_table
from lae_plugin.training.retrain import score_held_out
from lae_plugin.training.simulator import simulate
from lae_plugin.training.trainer import TRAINING_CONFIGS
from lae_plugin.training.tune import search_space
from lae_plugin.training.tune.search_space import STAGES, TABLE_3, Space, TrialMetrics, Values, train_candidate
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.atomic import write_atomically
from redrock_hooks.parallel.resources import choose_device

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _StudyConfig:
    """The settings that all workers of a study must have in common."""

    trials: int
    epochs: int
    seed: int
    data: int
    version: int = FORMAT_VERSION


def tune(
    directory: Path | str,
    inputs: Sequence[Path | str] = (),
    labels: Path | str | None = None,
    *,
    trials: int = TUNE_TRIALS,
    epochs: int = TUNE_EPOCHS,
    spectra: int = TUNE_SPECTRA,
    seed: int = 0,
    device: str = "cpu",
) -> dict[str, Any]:
    """Run or resume a hyperparameter search. Processes that make the same call share the work.

    The best values train ``paper.safetensors``, whose test is written to ``paper-test/``.

    Parameters
    ----------
    directory : path
        The study's directory.
    inputs : sequence of paths
        Coadds or productions. With none, the spectra are simulated.
    labels : path, optional
        The labels of `inputs`, as `labels.read_labels` reads them.
    trials : int
        The number of trials in each of the four stages.
    epochs : int
        The number of epochs of a trial that is not pruned.
    spectra : int
        The number of spectra to simulate, without `inputs`.
    seed : int
        The random seed.
    device : str
        ``cpu``, ``cuda`` or ``cuda:N``.

    Returns
    -------
    dict
        The content of ``best.json``, the metrics of the `test`, and the `failures` of unreadable coadds.

    Raises
    ------
    UsageError
        If a value is out of range, or `directory` holds a study with other settings.
    InputError
        If there are too few labels, or the journal is corrupt.
    """
    if bool(inputs) != (labels is not None):
        raise UsageError("give both the coadds and their labels, or neither")
    check_range("trials", trials, 1)
    check_range("epochs", epochs, 1)
    check_range("spectra", spectra, 1, MAX_LABELED)
    check_seed(seed)
    directory, device = Path(directory), choose_device(device)
    check_evaluation_directory(directory / "paper-test")
    if not (directory / "study.log").exists():
        for name in "best.json", "paper.safetensors":
            if (directory / name).exists():
                raise UsageError(f"{directory / name} exists and is not from a study; choose another directory")
    dataset = read_dataset(inputs, labels) if inputs else _simulate_dataset(spectra, seed)
    train_set, validation_set = dataset.get_split("train"), dataset.get_split("validation")
    lae_count = (validation_set.source_class == SourceClass.LAE).sum() if validation_set else 0
    if train_set is None or validation_set is None or not 0 < lae_count < len(validation_set):
        raise InputError(f"{labels or 'the simulated dataset'}: tuning needs at least 4 LAEs and 4 non-LAEs")
    label_checksum = _compute_checksum([dataset.truth[name].tolist() for name in ("TARGETID", "KIND")])
    config = _StudyConfig(trials, epochs, seed, label_checksum)
    train_set, validation_set = train_set.to(device), validation_set.to(device)

    best, stages, journal = TABLE_3, [], directory / "study.log"
    for number, space in enumerate([*STAGES, None], 1):
        space = space or {name: axis.narrow_around(best[name]) for stage in STAGES for name, axis in stage.items()}
        study = _open_study(journal, f"stage-{number}", config)
        # No worker waits for another's trial, which may have been killed: it starts one more.
        while len(finished := _get_finished_trials(study, journal)) < trials:
            _run_trial(study, space, best, (train_set, validation_set), config)
        selection = _select_best_trial(sorted(finished, key=lambda trial: trial.datetime_complete or 0)[:trials])
        stages.append(_commit_selection(selection, journal, f"stage-{number}-selection", config))
        best = stages[-1]["values"]

    result = {"version": FORMAT_VERSION, "values": best, "stages": stages}
    write_atomically(directory / "best.json", json.dumps(result, indent=1).encode())
    model = directory / "paper.safetensors"
    network = train_candidate(best, LabeledSpectra.concatenate([train_set, validation_set]), epochs, seed)
    if search_space.compute_validation_metrics(network, validation_set).loss >= search_space.DIVERGED_LOSS:
        raise InputError(f"{model}: not written, because training with the best values diverged; run more trials")
    write_atomically(model, pack_network(network, {"tuned": best, **asdict(config)}))
    if test := score_held_out(model, dataset, device):
        write_evaluation(test, directory / "paper-test")
    return result | {"test": test, "failures": dataset.failures}


def _simulate_dataset(count: int, seed: int) -> TrainingDataset:
    """Drawn on the CPU, so that every worker has the same spectra."""
    starts, rate = range(0, count, SIMULATION_BLOCK_SIZES["cpu"]), TRAINING_CONFIGS["paper"].lae_rate
    seeds = np.random.default_rng(seed).integers(2**31, size=len(starts)).tolist()
    blocks = [simulate(min(starts.step, count - start), seeds[i], lae_rate=rate) for i, start in enumerate(starts)]
    spectra = LabeledSpectra.concatenate(blocks)
    truth = make_unlabeled_truth(count)
    truth.update(make_truth_table(spectra))
    truth["PART"] = split_by_group(np.arange(count), truth["KIND"] == "LAE")
    return TrainingDataset(spectra, truth)


def _open_study(path: Path, name: str, config: _StudyConfig) -> optuna.Study:
    path.parent.mkdir(parents=True, exist_ok=True)
    # With 120 epochs, the worse half of the trials stop at 40, and half of the rest at 80.
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=max(1, config.epochs // 3), reduction_factor=2)
    try:
        storage = JournalStorage(JournalFileBackend(str(path)))
        study = optuna.create_study(storage=storage, study_name=name, pruner=pruner, load_if_exists=True)
    except (ValueError, LookupError, TypeError, AssertionError, RuntimeError) as error:
        raise InputError(f"{path}: not a study, or a corrupt one ({error})") from error
    if "plan" not in study.user_attrs:
        study.set_user_attr("plan", asdict(config))
    if study.user_attrs["plan"] != asdict(config):
        raise UsageError(f"{path} is a study with other settings or labels: repeat those, or choose another directory")
    return study


def _get_finished_trials(study: optuna.Study, path: Path) -> list[FrozenTrial]:
    trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED])
    if any(trial.user_attrs.get("checksum") != _compute_checksum(trial.user_attrs.get("record")) for trial in trials):
        raise InputError(f"{path}: corrupt: the record of a trial does not match its checksum")
    return trials


def _commit_selection(selection: dict[str, Any], path: Path, name: str, config: _StudyConfig) -> dict[str, Any]:
    """Record a stage's `selection` unless another worker has, and return the first one in the journal.

    Workers can select differently: Optuna stamps a trial's end before it locks the journal, by its own node's clock,
    so a trial that sorts early can appear late. Only the order of the journal is the same for all.
    """
    study = _open_study(path, name, config)
    if not study.trials:
        attributes = {"record": selection, "checksum": _compute_checksum(selection)}
        study.add_trial(optuna.trial.create_trial(value=0, user_attrs=attributes))
    if not (selections := _get_finished_trials(study, path)):
        raise InputError(f"{path}: corrupt: {name} has no record")
    return selections[0].user_attrs["record"]


def _run_trial(
    study: optuna.Study, space: Space, fixed: Values, splits: Sequence[LabeledSpectra], config: _StudyConfig
) -> None:
    train_set, validation_set = splits
    trial = study.ask()
    # Seeded for each trial: workers, and a resumed run, would otherwise repeat the same draws.
    study.sampler = optuna.samplers.TPESampler(seed=_compute_checksum([config.seed, study.study_name, trial.number]))
    values = fixed | {name: axis.suggest(trial, name) for name, axis in space.items()}
    history: list[TrialMetrics] = []

    def after_epoch(network: PaperNetwork) -> None:
        history.append(search_space.compute_validation_metrics(network, validation_set))
        trial.report(search_space.aggregate_epochs(history).loss, len(history))
        if len(history) < config.epochs and trial.should_prune():
            raise optuna.TrialPruned

    with suppress(optuna.TrialPruned):
        train_candidate(values, train_set, config.epochs, config.seed, after_epoch)
    metrics = search_space.aggregate_epochs(history)
    record = {"values": values, "metrics": metrics._asdict()}
    trial.set_user_attr("record", record)
    trial.set_user_attr("checksum", _compute_checksum(record))
    if len(history) < config.epochs:
        study.tell(trial, state=TrialState.PRUNED)
    else:
        study.tell(trial, metrics.loss)
    message = "%s, trial %d, %d epochs: accuracy %.3f, BCE %.3g, MSE %.3g"
    log.info(message, study.study_name, trial.number, len(history), *metrics)


def _select_best_trial(trials: list[FrozenTrial]) -> dict[str, Any]:
    records = [trial.user_attrs["record"] for trial in trials]
    front = search_space.find_pareto_front([TrialMetrics(**record["metrics"]) for record in records])
    return {"trial": trials[front[0]].number, **records[front[0]], "pareto_front": [trials[i].number for i in front]}


def _compute_checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
