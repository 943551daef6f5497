"""The fraction of the injected LAEs that was detected."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from astropy.table import Column, Table

from lae_plugin.common.statistics import Metrics, compute_wilson_interval, make_proportion
from lae_plugin.detect.verdicts import COLUMNS
from lae_plugin.science.audit.injection import FLUX_EDGES, FWHM_EDGES
from lae_plugin.science.line_shapes import ShapeFit

SNR_EDGES = np.array([1, 1.5, 2, 2.5, 3, 4, 5, 7, 30])
FLUX_RATIO_EDGES = 10 ** np.r_[-0.55:0.56:0.1, 0.8, 1.5]  # flux over FLUX_LIMIT; one bin is centered on 1
Z_BINS = 8
AXES = {
    "FLUX": "line flux in the fiber, not corrected for dust",
    "Z_LYA": "redshift of the red peak",
    "FWHM": "width of the red peak before the instrument",
}


@dataclass(frozen=True)
class InjectionResults:
    """All rows of `injection.INJECTION`, the run's threshold, the number of hosts, and the range of their priors.

    `shapes` holds the targets' detections as rows of `line_shapes.SHAPE`.
    """

    injections: np.ndarray
    threshold: float
    host_count: int
    z_range: tuple[float, float]
    shapes: np.ndarray

    @cached_property
    def weights(self) -> np.ndarray:
        """The weights that match the injections to the detections."""
        return ShapeFit.match_detections(self.injections, self.is_found, self.shapes).compute_weights().astype("f4")

    @property
    def is_found(self) -> np.ndarray:
        return self.injections["P_LAE"] > self.threshold

    @property
    def edges(self) -> dict[str, np.ndarray]:
        return {"FLUX": FLUX_EDGES, "Z_LYA": np.linspace(*self.z_range, Z_BINS + 1).round(4), "FWHM": FWHM_EDGES}

    def count_cells(self) -> np.ndarray:
        """Return the numbers of found and of all lines of the flux grid, shape (2, flux, redshift, width)."""
        on_grid = ~self.injections["IS_SCALED"]
        cells = np.zeros((2, *(edges.size - 1 for edges in self.edges.values())), int)
        for counts, lines in zip(
            cells, (self.injections[on_grid & self.is_found], self.injections[on_grid]), strict=True
        ):
            np.add.at(counts, tuple(np.digitize(lines[name], edges[1:-1]) for name, edges in self.edges.items()), 1)
        return cells

    def compute_metrics(self) -> Metrics:
        lines, grid_flux = self.injections, np.where(self.injections["IS_SCALED"], np.nan, self.injections["FLUX"])
        return {
            "hosts": self.host_count,
            "injected": len(lines),
            "by_snr": self._bin("snr", lines["SNR"], SNR_EDGES, self.weights),
            "by_flux": self._bin("flux", grid_flux, FLUX_EDGES, np.ones(len(lines))),
            "by_flux_ratio": self._bin(
                "flux_ratio", lines["FLUX"] / lines["FLUX_LIMIT"], FLUX_RATIO_EDGES, self.weights
            ),
        }

    def make_grid_table(self) -> Table:
        """Return a row for each cell, in the order of an array with the axes flux, redshift and width."""
        table, cells = Table(), self.count_cells()
        for name, index in zip(AXES, np.indices(cells.shape[1:]).reshape(len(AXES), -1), strict=True):
            for end, edges in ("MIN", self.edges[name][:-1]), ("MAX", self.edges[name][1:]):
                unit, description = COLUMNS[name][1] or None, f"The cell's {end.lower()}imum {AXES[name]}"
                table[f"{name}_{end}"] = Column(edges[index], unit=unit, description=description)
        found, injected = cells.reshape(2, -1)
        table["N_INJECTED"], table["N_FOUND"] = injected, found
        interval = compute_wilson_interval(found, injected)
        table["COMPLETENESS"], table["COMPLETENESS_LOW"], table["COMPLETENESS_HIGH"] = interval
        table["COMPLETENESS"].description = "N_FOUND / N_INJECTED, or NaN; its 95% interval runs from _LOW to _HIGH"
        return table

    def make_injection_table(self) -> Table:
        """Return a row for each injected line."""
        table = Table(self.injections, meta={"EXTNAME": "INJECTIONS"})
        table["IS_FOUND"], table["WEIGHT"], table["EW"].unit = self.is_found, self.weights, "Angstrom"
        for name in "FLUX", "FLUX_LIMIT", "MEASURED_FLUX", "FWHM", "MEASURED_FWHM":
            table[name].unit = COLUMNS[name.removeprefix("MEASURED_")][1]
        return table

    def _bin(self, name: str, values: np.ndarray, edges: np.ndarray, weights: np.ndarray) -> list[Metrics]:
        """Return weighted proportions, whose totals are Kish's effective sample sizes."""
        indices = np.digitize(np.nan_to_num(values), edges)
        found_sum, weight_sum, square_sum = (
            np.bincount(indices, terms, edges.size + 1)[1:-1]
            for terms in (weights * self.is_found, weights, weights**2)
        )
        found, injected = np.rint([found_sum, weight_sum] * (weight_sum / square_sum.clip(min=1e-30)))
        return [
            {f"{name}_min": low, f"{name}_max": high, **make_proportion(count, total)}
            for (low, high), count, total in zip(itertools.pairwise(edges.tolist()), found, injected, strict=True)
        ]
