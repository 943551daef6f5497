"""The stray-light veto: lines in many fibers of a file that agree in wavelength more closely than galaxies can.

The lines around a wavelength are fitted as a uniform density plus one Gaussian. Stray light is a Gaussian about as
narrow as the measurement errors. A galaxy group is a wider one, because of its members' motions and Lya offsets.
"""

import numpy as np

from lae_plugin.constants import C_KMS, LYA
from lae_plugin.detect.base import Detector
from lae_plugin.detect.grid import PIXEL, Spectra
from lae_plugin.detect.verdicts import Flag

# Half widths in Angstrom: of the lines that are counted as coincident, vetoed, fitted, and used for the density.
CORE_HALF_WIDTH, VETO_HALF_WIDTH, FIT_HALF_WIDTH, BACKGROUND_HALF_WIDTH = 1.2, 2.0, 14.0, 70.0
STRAY_SIGMAS = (0.15, 0.5, 1.0)  # Angstrom: barycentric corrections, and a wavelength that varies from fiber to fiber
GROUP_SIGMAS_KMS = (120.0, 250.0)  # the scatter of Lya offsets alone is 100 km/s
CENTROID_ERROR_KMS = 200.0  # divided by the line's significance
MIN_LINES = 4
MIN_LOG_RATIO_TO_GROUP = 4.0  # under 1% of groups at 150 km/s reach it
# Against unclustered lines, less the log of the number of lines in the file. 0.1% of files reach the first by chance.
MIN_LOG_RATIO_TO_UNIFORM, SUSPECT_LOG_RATIO = 7.0, 3.0
# Independent noise moves a line's wavelength and significance by far more than this.
WAVE_TOLERANCE, SIGNIFICANCE_TOLERANCE = 0.02, 0.02
CENTER_STEP = 0.1  # Angstrom
CHUNK_SIZE = 128  # trial wavelengths


def is_stray_light(detector: Detector, spectra: Spectra, predictions: np.ndarray) -> np.ndarray:
    """Return True for the rows whose line is stray light.

    A prediction holds one line of its spectrum, and none for a skipped fiber. So where a detection is in a suspect
    excess, all fibers are searched again. Their other peaks cannot be members of a galaxy group.
    """
    wave = LYA * (1 + predictions["Z_LYA"])
    stray, suspect = find_excess_lines(wave, predictions["SIGNIFICANCE"])
    suspect &= np.isin(predictions["CLASS"], ("LAE", "AGN")) & ~stray
    if suspect.any():
        low, high = wave[suspect].min() - BACKGROUND_HALF_WIDTH, wave[suspect].max() + BACKGROUND_HALF_WIDTH
        rows, peak_wave, significance = detector.list_peaks(spectra, (low / LYA - 1, high / LYA - 1))
        is_predicted = abs(peak_wave - wave[rows]) < FIT_HALF_WIDTH / 2
        is_unclassified_target = predictions["FLAGS"][rows] == Flag.NOT_SELECTED
        in_excess, _ = find_excess_lines(peak_wave, significance, is_predicted | is_unclassified_target, PIXEL)
        stray[rows[in_excess & is_predicted & suspect[rows]]] = True
    return stray


def find_excess_lines(
    wave: np.ndarray, significance: np.ndarray, may_be_galaxy: np.ndarray | bool = True, wave_step: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return which lines are stray light, and which are in an excess of any width.

    `wave` is in Angstrom, rounded to `wave_step`, with NaN for no line. Copies of a spectrum count once.
    """
    lines = np.flatnonzero(np.isfinite(wave) & (significance > 0))
    keys = np.rint(wave[lines] / WAVE_TOLERANCE) + 1j * np.rint(significance[lines] / SIGNIFICANCE_TOLERANCE)
    lines = lines[np.unique(keys, return_index=True)[1]]
    lines = lines[np.argsort(wave[lines], kind="stable")]
    sorted_wave, is_galaxy = wave[lines], np.broadcast_to(may_be_galaxy, wave.shape)[lines]
    error = np.hypot(sorted_wave * CENTROID_ERROR_KMS / C_KMS / significance[lines], wave_step / 2)

    start, stop = _find_neighbors(sorted_wave, sorted_wave, CORE_HALF_WIDTH)
    totals = np.r_[0, sorted_wave.cumsum()]
    centers = ((totals[stop] - totals[start]) / (stop - start))[stop - start >= MIN_LINES - 1]
    centers = CENTER_STEP * np.unique(np.rint(centers / CENTER_STEP))
    to_uniform, to_group = np.zeros((2, len(centers)))
    for first in range(0, len(centers), CHUNK_SIZE):
        chunk = slice(first, first + CHUNK_SIZE)
        to_uniform[chunk], to_group[chunk] = _compute_log_ratios(centers[chunk], sorted_wave, error, is_galaxy)
    to_uniform -= np.log(max(len(lines), 1))
    is_stray = (to_uniform > MIN_LOG_RATIO_TO_UNIFORM) & (to_group > MIN_LOG_RATIO_TO_GROUP)
    is_stray &= count_neighbors(sorted_wave, centers, CORE_HALF_WIDTH) >= MIN_LINES
    stray, suspect = (
        count_neighbors(centers[selected], wave, VETO_HALF_WIDTH) > 0
        for selected in (is_stray, to_uniform > SUSPECT_LOG_RATIO)
    )
    return stray, suspect


def _compute_log_ratios(
    centers: np.ndarray, wave: np.ndarray, error: np.ndarray, may_be_galaxy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-likelihood ratios of stray light at each center to unclustered lines, and to a galaxy group."""
    start, stop = _find_neighbors(wave, centers, FIT_HALF_WIDTH)
    index = start[:, None] + np.arange((stop - start).max())
    is_line, index = index < stop[:, None], index.clip(max=len(wave) - 1)
    offset, error = wave[index] - centers[:, None], error[index]
    # The denser side, so that the edge of a filter is no excess. One line is added, as an empty side is no proof of 0.
    outer_start, outer_stop = _find_neighbors(wave, centers, BACKGROUND_HALF_WIDTH)
    density = (np.maximum(start - outer_start, outer_stop - stop) + 1) / (BACKGROUND_HALF_WIDTH - FIT_HALF_WIDTH)

    def fit_gaussians(offset: np.ndarray, sigmas: np.ndarray, is_member: np.ndarray) -> np.ndarray:
        variance = sigmas**2 + error**2
        contrast = is_member * np.exp(-0.5 * offset**2 / variance) / (np.sqrt(2 * np.pi * variance) * density[:, None])
        count = is_line.sum(1, keepdims=True)
        for _ in range(6):  # expectation-maximization of the number of lines in the Gaussian
            count = (1 - 1 / (1 + count * contrast)).sum(-1, keepdims=True)
        return (np.log1p(count * contrast).sum(-1) - count[..., 0]).max(0).clip(min=0)

    stray = fit_gaussians(offset, np.reshape(STRAY_SIGMAS, (-1, 1, 1)), is_line)
    group_sigmas = np.multiply.outer(GROUP_SIGMAS_KMS, centers[:, None] / C_KMS)
    is_near = is_line & (abs(offset) < 3 * group_sigmas[0])
    mean_offset = (offset * is_near).sum(1, keepdims=True) / is_near.sum(1, keepdims=True)
    return stray, stray - fit_gaussians(offset - mean_offset, group_sigmas, is_line & may_be_galaxy[index])


def _find_neighbors(sorted_values: np.ndarray, centers: np.ndarray, half_width: float) -> tuple[np.ndarray, np.ndarray]:
    return np.searchsorted(sorted_values, centers - half_width), np.searchsorted(sorted_values, centers + half_width)


def count_neighbors(sorted_values: np.ndarray, centers: np.ndarray, half_width: float) -> np.ndarray:
    """Return how many of the sorted values lie within `half_width` of each center."""
    start, stop = _find_neighbors(sorted_values, centers, half_width)
    return stop - start
