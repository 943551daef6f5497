"""`rrlae counts`, on populations observed by a synthetic detector whose true numbers are known."""

import json
from pathlib import Path

import numpy as np
import pytest
from astropy.cosmology import Planck18
from astropy.table import Table

from lae_plugin.cli import main
from lae_plugin.constants import LYA
from lae_plugin.detect.verdicts import Flag
from lae_plugin.science.audit.completeness import InjectionResults
from lae_plugin.science.audit.injection import INJECTION, draw_laes
from lae_plugin.science.catalog import build_catalog
from lae_plugin.science.counts import compute_counts
from lae_plugin.science.counts.build import TARGET, count_targets
from lae_plugin.science.extinction import compute_transmission
from lae_plugin.science.line_shapes import select_shapes
from lae_plugin.science.selection_function import compute_completeness
from lae_plugin.settings import Settings
from redrock_hooks.errors import InputError
from tests.support.files import write_sidecar, write_spectra

FLUX_EDGES = 10 ** np.arange(0, 2.01, 0.2)


def observe(flux, limit, rng):
    """Return the measured flux, with an error of 0.4 FLUX_LIMIT, and whether it exceeds the limit."""
    measured = flux + 0.4 * limit * rng.normal(size=flux.size)
    return measured, measured > limit


def draw_shapes(fwhm, flux_ratio, rng):
    """Return the measured shapes of lines whose detection does not depend on them."""
    return {"FWHM": fwhm, "SNR": 3 * flux_ratio, "SIGNIFICANCE": 7.5 * flux_ratio * rng.lognormal(0, 0.1, fwhm.size)}


def make_injections(count=100_000):
    rng = np.random.default_rng(0)
    flux, limit = 10 ** rng.uniform(-0.4, 2.6, count), 10 ** rng.uniform(0.3, 0.9, count)
    measured, is_found = observe(flux, limit, rng)
    columns = {"Z_LYA": rng.uniform(2, 3, count), "FLUX": flux, "FLUX_LIMIT": limit, "MEASURED_FLUX": measured}
    table = Table(np.zeros(count, INJECTION))
    table["FWHM"], table["EW"], table["CIII_RATIO"] = draw_laes(columns["Z_LYA"], rng)["FWHM"], 50, 0.01
    table.update(columns | {"IS_FOUND": is_found, "P_LAE": 1.0 * is_found, "WEIGHT": np.ones(count)})
    for name, values in draw_shapes(table["FWHM"], measured / limit, rng).items():
        table[f"MEASURED_{name}"] = values
    return np.asarray(table)


def make_targets(count, seed, is_correlated=False):
    """Return rows of TARGET and their true fluxes: a Schechter function, or a fixed range of flux over limit."""
    rng, targets = np.random.default_rng(seed), np.zeros(count, TARGET)
    limit, grid = 10 ** rng.uniform(0.3, 0.9, count), np.geomspace(0.5, 300, 2000)
    weights = grid**-0.7 * np.exp(-grid / 25)
    flux = (
        limit * 10 ** rng.uniform(-0.1, 1, count)
        if is_correlated
        else rng.choice(grid, count, p=weights / weights.sum())
    )
    targets["FLUX"], targets["P_LAE"] = observe(flux, limit, rng)
    targets["TARGETID"], targets["FLUX_LIMIT"], targets["Z_LYA"] = np.arange(count), limit, rng.uniform(2, 3, count)
    targets["RATE"], targets["Z_LOW"], targets["Z_HIGH"] = 0.6, 2, 3
    for name, values in draw_shapes(draw_laes(targets["Z_LYA"], rng)["FWHM"], targets["FLUX"] / limit, rng).items():
        targets[name] = values
    return targets, flux


@pytest.mark.parametrize("is_correlated", [False, True])
@pytest.mark.parametrize("seed", [1, 2])
def test_true_numbers_are_recovered_whether_or_not_flux_depends_on_depth(seed, is_correlated):
    targets, flux = make_targets(20_000, seed, is_correlated)
    table = count_targets(targets, make_injections(), z_bins=2, flux_bins=FLUX_EDGES)
    expected = np.histogram2d(targets["Z_LYA"], flux, [[2, 2.5, 3], FLUX_EDGES])[0].ravel()
    is_complete = table["COMPLETENESS"] >= 0.3
    error = abs(table["N_TRUE"] - expected)[is_complete]
    assert is_complete.sum() >= 14
    pulls = error / table["N_TRUE_ERR"][is_complete]
    assert (pulls.max() < 3, np.mean(pulls**2) < 1.5) == (True, True)
    assert (table["N_TRUE_ERR"] < 0.1 * expected)[(table["COMPLETENESS"] > 0.7) & (expected > 500)].all()
    assert abs(table["N_DETECTED"] / expected.clip(1) - 1)[is_complete].max() > 0.3


def test_a_detection_counts_with_its_probability():
    targets, injections = make_targets(3000, 1)[0], make_injections()
    certain = count_targets(targets, injections, z_bins=1, flux_bins=[10, 100])["N_TRUE"][0]
    targets["P_LAE"] *= 0.8
    assert count_targets(targets, injections, z_bins=1, flux_bins=[10, 100])["N_TRUE"][0] == pytest.approx(
        0.8 * certain, rel=0.01
    )


@pytest.mark.parametrize(("rate", "p_track_excess", "expected_ratio"), [(0.6, 0.25, 1), (0.6, 0, 0.75), (1e-3, 0, 1)])
def test_a_p_lae_that_is_too_low_by_the_prior_of_tracks_or_by_the_rate_does_not_lower_the_counts(
    rate, p_track_excess, expected_ratio
):
    (targets, flux), injections = make_targets(20_000, 1), make_injections()
    for rows in targets, injections:
        rows["P_LAE"] *= 0.75
    targets["RATE"], injections["P_TRACK_EXCESS"] = rate, p_track_excess
    (row,) = count_targets(targets, injections, z_bins=1, flux_bins=[10, 100])
    true_count = np.sum((flux > 10) & (flux < 100))
    assert row["N_TRUE"] == pytest.approx(expected_ratio * true_count, rel=0.03)
    assert row["N_TRUE"] + 3 * row["N_TRUE_ERR"] > true_count
    assert row["COMPLETENESS"] > 0.97


def observe_widths(rows, flux, fwhm, rng, prefix=""):
    """Fill the measurements of `rows`, for a detector that finds a broader line less significant."""
    measured = flux + 0.2 * rows["FLUX_LIMIT"] * rng.normal(size=flux.size)
    snr = 3 * measured / rows["FLUX_LIMIT"]
    significance = 2.5 * snr * (fwhm / 320) ** -0.5 * rng.lognormal(0, 0.05, flux.size)
    for name, values in {"FLUX": measured, "FWHM": fwhm, "SNR": snr, "SIGNIFICANCE": significance}.items():
        rows[prefix + name] = values
    rows["P_LAE"] = significance > 7.5


@pytest.mark.parametrize("typical_fwhm", [200, 520])
def test_the_counts_hold_for_lines_of_other_widths_than_the_injected_ones(typical_fwhm):
    (targets, flux), injections, rng = make_targets(20_000, 1), make_injections(), np.random.default_rng(0)
    observe_widths(targets, flux, typical_fwhm * rng.lognormal(0, 0.25, flux.size), rng)
    observe_widths(injections, injections["FLUX"], injections["FWHM"], rng, "MEASURED_")
    injections["IS_FOUND"] = injections["P_LAE"]
    (row,) = count_targets(targets, injections, z_bins=1, flux_bins=[3, 6])
    is_in_bin = (flux > 3) & (flux < 6)
    assert row["COMPLETENESS"] == pytest.approx(targets["P_LAE"][is_in_bin].mean(), abs=0.05)
    assert row["N_TRUE"] == pytest.approx(is_in_bin.sum(), rel=0.1)


def test_the_audits_selection_function_is_that_of_the_detected_widths():
    (targets, flux), injections, rng = make_targets(20_000, 1), make_injections(), np.random.default_rng(0)
    observe_widths(targets, flux, 520 * rng.lognormal(0, 0.25, flux.size), rng)
    observe_widths(injections, injections["FLUX"], injections["FWHM"], rng, "MEASURED_")
    results = InjectionResults(injections, 0.5, 1, (2, 3), select_shapes(targets[targets["P_LAE"] > 0]))
    expected = targets["P_LAE"][abs(np.log10(flux / targets["FLUX_LIMIT"])) < 0.05].mean()
    (at_limit,) = (
        part
        for part in results.compute_metrics()["by_flux_ratio"]
        if part["flux_ratio_min"] < 1 < part["flux_ratio_max"]
    )
    from_table = compute_completeness(np.ones(1), np.asarray(results.make_injection_table()))[0]
    assert expected < 0.25  # the injected widths alone give 0.5
    assert (at_limit["value"], from_table) == pytest.approx((expected, expected), abs=0.05)


def test_the_volume_is_that_of_the_priors_and_a_bin_outside_them_has_no_number():
    targets = make_targets(3000, 1)[0]
    table = count_targets(targets, make_injections(), area=2.0, z_bins=[1.5, 3, 4], flux_bins=[10, 100])
    volume = np.diff(Planck18.comoving_volume([2, 3]).value)[0] * 2.0 / 41253
    assert (table["VOLUME"][0], table["PHI"][0]) == pytest.approx((volume, table["N_TRUE"][0] / volume), rel=0.005)
    luminosity = 4 * np.pi * Planck18.luminosity_distance(2.5).to_value("cm") ** 2 * 1e-16
    assert table["LUMINOSITY_MIN"][0] == pytest.approx(luminosity, rel=0.02)
    assert np.isnan([table["N_TRUE"][1], table["PHI"][1]]).all()


@pytest.fixture(scope="module")
def audit_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit")
    Table(make_injections(5000)).write(directory / "injections.fits")
    write_audit_settings(directory)
    return directory


def write_audit_settings(directory, **changes):
    settings = {"checksum": "abc", "threshold": 0.5, "rate": 0.01, "z_range": Settings.z_range, "priors_checksum": ""}
    metrics = {"version": 2, "settings": settings | changes, "completeness": {}, "pile_ups": {}}
    (directory / "audit.json").write_text(json.dumps(metrics))


def write_bright_run(directory, name="0", count=6, ebv=0.0, cards=(), **columns):
    """Write a run of `count` LAEs of flux 50 at z = 2.5, and return its output directory."""
    targetids, images = 1 + np.arange(count), np.ones((2, count, 7781))
    coadd = write_spectra(
        directory / f"coadd-{name}.fits", *images, {"TARGETID": targetids, "EBV": np.full(count, ebv)}, "B"
    )
    defaults = {"CLASS": "LAE", "P_LAE": 1, "Z_LYA": 2.5, "FLUX": 50, "FLUX_LIMIT": 4}
    write_sidecar(directory / f"out/lae-{name}.fits", targetids, defaults | columns, COADD=str(coadd), **dict(cards))
    return directory / "out"


def test_agn_kept_fits_and_repeats_are_not_counted(tmp_path, audit_directory):
    flags = [0, 0, 0, Flag.KEPT_REDROCK, Flag.KEPT_QUASAR, 0]
    write_bright_run(tmp_path, CLASS=["LAE"] * 5 + ["AGN"], FLAGS=flags)
    outdir = write_bright_run(tmp_path, "shallow", FLUX_LIMIT=8)
    table = compute_counts(outdir, audit_directory, z_bins=1, flux_bins=[20, 100])
    assert (table.meta["NTARGETS"], table["N_DETECTED"][0], table["N_TRUE"][0]) == (6, 3, pytest.approx(3, abs=0.1))


def test_fluxes_are_corrected_for_dust(tmp_path, audit_directory):
    flux = 50 / compute_transmission(np.array(0.2), LYA * 3.5)
    table = compute_counts(
        write_bright_run(tmp_path, ebv=0.2), audit_directory, z_bins=[2.4, 2.6], flux_bins=[30, flux / 1.4, 300]
    )
    assert list(table["N_TRUE"]) == pytest.approx([0, 6], abs=0.2)


@pytest.mark.parametrize("name", ["counts.fits", "counts.ecsv", "counts.csv"])
def test_the_command_writes_a_table_and_a_figure_and_replaces_neither_without_overwrite(
    tmp_path, audit_directory, name
):
    arguments = ["counts", str(write_bright_run(tmp_path)), "--audit", str(audit_directory), "-o", str(tmp_path / name)]
    assert main([*arguments, "--area", "1", "--z-bins", "2"]) == 0
    assert np.nansum(Table.read(tmp_path / name)["N_TRUE"]) == pytest.approx(6, abs=1)
    assert (tmp_path / "counts.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / name).unlink()
    assert main(arguments) == 2


@pytest.mark.parametrize(
    ("audit_settings", "run_cards", "message"),
    [
        ({"checksum": "other"}, {}, "another model"),
        ({"rate": 0.6}, {}, r"another rate \(0.6\) than the run \(0.01\)"),
        ({"z_range": [2, 5]}, {}, r"another z_range \(\[2, 5\]\)"),
        ({"priors": "a.fits", "priors_checksum": "a"}, {}, r"other priors \(a.fits\) than the run \(none\)"),
        ({}, {"PRIORS": "b.fits", "PRIORSUM": "b"}, r"other priors \(none\) than the run \(b.fits\)"),
        ({"priors_checksum": "a"}, {"PRIORSUM": "b"}, "other priors"),
    ],
)
def test_an_audit_with_other_settings_is_rejected(tmp_path, audit_directory, audit_settings, run_cards, message):
    outdir = write_bright_run(tmp_path, cards=run_cards)
    (tmp_path / "injections.fits").symlink_to(audit_directory / "injections.fits")
    write_audit_settings(tmp_path, **audit_settings)
    with pytest.raises(InputError, match=message):
        compute_counts(outdir, tmp_path)
    with pytest.raises(InputError, match=message):
        build_catalog(outdir, audit_directory=tmp_path)


def test_calls_of_rrdesi_with_their_own_priors_accept_an_audit_with_priors(tmp_path, audit_directory):
    for name in "ab":
        outdir = write_bright_run(tmp_path, name, cards={"PRIORSUM": name})
    (tmp_path / "injections.fits").symlink_to(audit_directory / "injections.fits")
    write_audit_settings(tmp_path, priors_checksum="union")
    assert compute_counts(outdir, tmp_path, z_bins=1).meta["NTARGETS"] == 6


def test_a_partial_run_needs_allow_partial(tmp_path, audit_directory):
    (write_bright_run(tmp_path) / "lae-1.fits").write_bytes(b"corrupt")
    with pytest.raises(InputError, match=r"lae-1\.fits"):
        compute_counts(tmp_path / "out", audit_directory)
    assert compute_counts(tmp_path / "out", audit_directory, z_bins=1, allow_partial=True).meta["PARTIAL"]


@pytest.mark.parametrize(
    "options",
    ["--area 0", "--area nan", "--z-bins 13", "--z-bins 3 2", "--z-bins 5 6", "--flux-bins 0 5", "--flux-bins 5"],
)
def test_invalid_options_exit_with_status_2(tmp_path, audit_directory, options):
    arguments = [
        "counts",
        str(write_bright_run(tmp_path)),
        "--audit",
        str(audit_directory),
        "-o",
        str(tmp_path / "x.fits"),
    ]
    assert main([*arguments, *options.split()]) == 2


def test_inputs_without_a_selection_function_or_an_lae_are_named(tmp_path, audit_directory):
    format1, outdir = Path(__file__).parents[1] / "format1", write_bright_run(tmp_path, CLASS="NONE")
    for run, audit, message in [
        (outdir, format1 / "audit", "an audit of format 1"),
        (outdir, tmp_path, r"audit\.json: cannot be read"),
        (format1 / "lae-main-dark-27000.fits", audit_directory, "a sidecar of format 1"),
        (outdir, audit_directory, "no LAE to count"),
    ]:
        with pytest.raises(InputError, match=message):
            compute_counts(run, audit)
