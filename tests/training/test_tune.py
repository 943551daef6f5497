import json
import multiprocessing
import shutil
from datetime import timedelta

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.storages.journal import JournalFileBackend, JournalStorage

from lae_plugin.cli import main
from lae_plugin.detect.model_io import load_network
from lae_plugin.training.tune import study as tuning
from lae_plugin.training.tune.search_space import (
    STAGES,
    TABLE_3,
    OrderedValues,
    TrialMetrics,
    aggregate_epochs,
    find_pareto_front,
)
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.parallel.resources import limit_threads
from tests.support.fuzzing import corrupt_bytes

SMALL = {"trials": 3, "epochs": 3, "spectra": 16}


@pytest.fixture(scope="module", autouse=True)
def narrow_networks():
    stages = (
        STAGES[0],
        STAGES[1] | {"channel_factor": OrderedValues([2, 4])},
        STAGES[2] | {"width": OrderedValues([8, 16])},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "STAGES", stages)
        patch.setattr(tuning, "TABLE_3", TABLE_3 | {"channel_factor": 2, "width": 8})
        yield


@pytest.fixture(scope="module")
def study(narrow_networks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    assert main(["tune", "-o", str(directory), *(f"--{name}={value}" for name, value in SMALL.items())]) == 0
    return directory


def load_stage(directory, stage):
    storage = JournalStorage(JournalFileBackend(str(directory / "study.log")))
    return optuna.load_study(study_name=f"stage-{stage}", storage=storage)


def read_trials(directory, stage):
    return load_stage(directory, stage).trials


def read_best(directory):
    return json.loads((directory / "best.json").read_text())


def test_each_stage_varies_its_own_values_and_passes_its_best_to_the_next(study):
    stages, fixed = read_best(study)["stages"], tuning.TABLE_3
    for number, space in enumerate(STAGES, 1):
        trials = [trial.user_attrs["record"] for trial in read_trials(study, number)]
        assert len({str(trial["values"]) for trial in trials}) == 3
        assert all(trial["values"][name] == fixed[name] for trial in trials for name in fixed.keys() - space.keys())
        fixed = min(trials, key=lambda trial: TrialMetrics(**trial["metrics"]).loss)["values"]
        assert stages[number - 1]["values"] == fixed
    for trial in read_trials(study, 4):
        assert len(trial.params) == 12
        assert abs(trial.user_attrs["record"]["values"]["kernel_1_1"] - fixed["kernel_1_1"]) <= 2


def test_poor_trials_are_pruned_and_the_best_values_make_a_model(study):
    lengths = {len(trial.intermediate_values) for stage in range(1, 5) for trial in read_trials(study, stage)}
    assert min(lengths) == 1 and max(lengths) == 3
    assert load_network(study / "paper.safetensors").shape.finder_kernels[0] == read_best(study)["values"]["kernel_1_1"]
    assert json.loads((study / "paper-test/evaluation.json").read_text())["spectra"] == 2


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(tuning, "write_evaluation", lambda metrics, directory: None)


def test_an_interrupted_study_resumes_from_its_finished_trials(study, tmp_path, monkeypatch, no_plots):
    calls, train_candidate = [], tuning.train_candidate

    def interrupted_once(*arguments):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return train_candidate(*arguments)

    monkeypatch.setattr(tuning, "train_candidate", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        tuning.tune(tmp_path, **SMALL)
    assert tuning.tune(tmp_path, **SMALL)["stages"][0] == read_best(study)["stages"][0]
    assert len(calls) == 4 * 3 + 2  # with the lost trial, and the final training


def test_two_workers_share_a_study_and_agree(tmp_path, no_plots):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def work():
        limit_threads()  # OpenMP's threads do not survive a fork
        results.put(tuning.tune(tmp_path, **SMALL)["stages"])

    other = context.Process(target=work)
    other.start()
    stages = tuning.tune(tmp_path, **SMALL)["stages"]
    other.join()
    assert other.exitcode == 0
    assert results.get() == stages
    assert all(3 <= len(read_trials(tmp_path, stage)) <= 4 for stage in range(1, 5))


def test_a_trial_that_ended_early_but_was_journaled_late_does_not_change_a_selection(study, tmp_path, no_plots):
    shutil.copy(study / "study.log", tmp_path)
    late_trial = read_trials(study, 1)[read_best(study)["stages"][0]["trial"]]
    late_trial.datetime_start = late_trial.datetime_complete = late_trial.datetime_start - timedelta(days=1)
    load_stage(tmp_path, 1).add_trial(late_trial)
    assert tuning.tune(tmp_path, **SMALL)["stages"] == read_best(study)["stages"]


def test_labeled_spectra_can_be_tuned_on(production, tmp_path, no_plots):
    result = tuning.tune(tmp_path, [production], production / "truth.fits", trials=1, epochs=1)
    assert 20 <= result["test"]["spectra"] <= 25


def test_other_settings_cannot_join_a_study(study):
    with pytest.raises(UsageError, match="other settings"):
        tuning.tune(study, **SMALL | {"epochs": 4})


def test_a_users_model_in_the_directory_is_not_replaced(tmp_path):
    (tmp_path / "paper.safetensors").write_text("weights")
    with pytest.raises(UsageError, match="is not from a study"):
        tuning.tune(tmp_path, **SMALL)


def test_too_few_spectra_are_rejected(tmp_path):
    with pytest.raises(InputError, match="at least 4 LAEs"):
        tuning.tune(tmp_path, spectra=3)


def test_a_corrupt_study_is_resumed_or_rejected(study, tmp_path, no_plots):
    for corrupt in corrupt_bytes((study / "study.log").read_bytes(), 12):
        (tmp_path / "study.log").write_bytes(corrupt)
        try:
            assert tuning.tune(tmp_path, **SMALL)["values"].keys() == TABLE_3.keys()
        except (InputError, UsageError) as error:
            assert "study.log" in str(error)


def test_table_3_lies_in_the_search_space():
    space = {name: span for stage in STAGES for name, span in stage.items()}
    assert list(TABLE_3.values()) == [0.0011, 64, 4.5, 25, 9, 7, 7, 64, 7, 5, 512, 0.2]
    assert list(space) == list(TABLE_3)
    assert all(TABLE_3[name] in span.values for name, span in space.items() if isinstance(span, OrderedValues))


def test_a_trials_least_accurate_epochs_are_ignored():
    epochs = [TrialMetrics(0.1, 99, 99)] + [TrialMetrics(0.9, bce, 1) for bce in range(19)]
    assert aggregate_epochs(epochs) == (0.9, 9, 1)


@given(st.lists(st.builds(TrialMetrics, *[st.integers(0, 5)] * 3), min_size=1))
def test_the_pareto_front_holds_the_undominated_trials_with_the_lowest_loss_first(trials):
    def is_dominated(one):
        return any(other.accuracy > one.accuracy and other.bce < one.bce and other.mse < one.mse for other in trials)

    front = find_pareto_front(trials)
    assert set(front) == {index for index, trial in enumerate(trials) if not is_dominated(trial)}
    assert trials[front[0]].loss == min(trial.loss for trial in trials)
