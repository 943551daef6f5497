"""The whole chain on a small simulated pilot program: simulate, fit with ``rrdesi --plugins lae``, compare, report."""

import logging
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import fitsio
import numpy as np
from astropy.table import MaskedColumn, Table

from lae_plugin.api import classify
from lae_plugin.common.plotting import save_figure
from lae_plugin.common.redshift import compute_velocity_offset
from lae_plugin.demo.templates import write_stub_templates
from lae_plugin.report import write_report
from lae_plugin.report.target import plot_spectrum
from lae_plugin.sidecar import overrides_redrock, read_sidecar
from lae_plugin.training.mock import write_mock
from lae_plugin.training.mock_programs import PILOT_LAE_RATE
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.io.redrock import read_redrock
from redrock_hooks.io.targetids import match_targetids

log = logging.getLogger(__name__)

SPECTRUM_COUNT, SEED = 32, 111  # a seed with several lines that only their redshift priors recover
TOLERANCE_KMS = 1000.0
FIGURE_NAME, LOG_NAME = "faint-lae.png", "rrdesi.log"
STAGES = {
    "Z_REDROCK": "Redrock alone",
    "Z_DEFAULT": "with the plugin at its defaults, for a survey",
    "Z_WITH_RATE": f"with the plugin and --lae-rate {PILOT_LAE_RATE}",
    "Z_WITH_PRIOR": "with the plugin, that rate and the redshift priors",
}


@dataclass(frozen=True)
class DemoResult:
    """The truth and the results, with a row for each spectrum, and the paths of the figure and the report."""

    comparison: Table
    figure_path: Path
    report_path: Path

    def format_summary(self) -> str:
        """Count the LAEs with a correct redshift at each stage, and the false LAEs."""
        is_lae = self.comparison["TRUTH"] == "LAE"
        laes, non_laes = self.comparison[is_lae], self.comparison[~is_lae]
        counts = [f"{_is_correct(laes, column).sum():4d}  {stage} ({column})" for column, stage in STAGES.items()]
        false_laes = (
            f"False LAEs in the {len(non_laes)} other spectra, with the priors: {sum(non_laes['CLASS'] == 'LAE')}"
        )
        return "\n".join([f"Correct redshifts of the {len(laes)} LAEs:", *counts, false_laes])


def run_demo(directory: str | Path) -> DemoResult:
    """Run the demo in `directory`, replacing an earlier one. Redrock uses RR_TEMPLATE_DIR, or else stub templates."""
    directory = Path(directory).absolute()
    simulated, fitted, figure_path = directory / "simulated", directory / "fitted", directory / FIGURE_NAME
    for path in [] if (simulated / "truth.fits").exists() else [fitted, figure_path, directory / LOG_NAME]:
        if path.exists():
            raise UsageError(f"{path} was not written by rrlae demo; choose another directory")
    (coadd,) = write_mock(simulated, SPECTRUM_COUNT, SEED, program="medium")
    _run_rrdesi(coadd, simulated / "priors.fits", fitted / "redrock-demo.fits", directory)
    comparison = _compare_redshifts(coadd, simulated / "truth.fits", fitted)
    laes = comparison[comparison["TRUTH"] == "LAE"]
    faintest = laes[np.lexsort([laes["LYA_SNR"], ~_is_correct(laes, "Z_WITH_PRIOR")])[0]]
    save_figure(plot_spectrum(fitted, faintest["TARGETID"]), figure_path)
    return DemoResult(comparison, figure_path, write_report(fitted, directory / "report"))


def _is_correct(table: Table, column: str) -> np.ndarray:
    return abs(compute_velocity_offset(table[column], table["Z_TRUE"])) < TOLERANCE_KMS


def _run_rrdesi(coadd: Path, priors: Path, outfile: Path, directory: Path) -> None:
    templates = os.environ.get("RR_TEMPLATE_DIR")
    if not templates:
        log.info("RR_TEMPLATE_DIR is not set, so Redrock fits with small stubs for its templates.")
        templates = str(write_stub_templates(directory / "stub-templates"))
    options = ["--plugins", "lae", "--lae-rate", str(PILOT_LAE_RATE), "--lae-priors", str(priors)]
    options += ["--mp", "2", "-i", str(coadd), "-o", str(outfile)]
    log.info("rrdesi %s", shlex.join(options))
    with (log_path := directory / LOG_NAME).open("w") as stream:
        process = subprocess.run(
            [sys.executable, "-m", "redrock_hooks", *options],
            env=os.environ | {"RR_TEMPLATE_DIR": templates},
            stdout=stream,
            stderr=subprocess.STDOUT,
        )
    if process.returncode:
        last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"rrdesi failed: {last_line} (its output is in {log_path})")


def _compare_redshifts(coadd: Path, truth_path: Path, fitted: Path) -> Table:
    """Tabulate the truth and the redshift at each of STAGES, with the LAEs first and by decreasing S/N."""
    fit, with_prior = read_redrock(fitted / "redrock-demo.fits"), read_sidecar(fitted / "lae-demo.fits").table
    tables = fitsio.read(truth_path), classify(coadd).as_array(), classify(coadd, rate=PILOT_LAE_RATE).as_array()
    truth, default, with_rate = (table[match_targetids(with_prior["TARGETID"], table["TARGETID"])] for table in tables)

    def make_column(values: np.ndarray, digits: int) -> MaskedColumn:
        return MaskedColumn(values, mask=np.isnan(values), format=f".{digits}f")

    def make_redshift_column(sidecar: np.ndarray) -> MaskedColumn:
        return make_column(np.where(overrides_redrock(sidecar), sidecar["Z_SYS"], fit.original["Z"]), 4)

    columns = {
        "TARGETID": truth["TARGETID"],
        "TRUTH": truth["KIND"],
        "LYA_SNR": make_column(truth["SNR"], 1),
        "Z_TRUE": make_column(truth["Z"], 4),
        "Z_REDROCK": make_column(fit.original["Z"], 4),
        "Z_DEFAULT": make_redshift_column(default),
        "Z_WITH_RATE": make_redshift_column(with_rate),
        "Z_WITH_PRIOR": make_column(fit.redshifts["Z"], 4),
        "P_LAE": make_column(with_prior["P_LAE"], 3),
        "CLASS": with_prior["CLASS"],
    }
    return Table(columns)[np.lexsort([-np.nan_to_num(truth["SNR"]), truth["KIND"] != "LAE"])]
