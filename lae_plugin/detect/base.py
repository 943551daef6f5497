"""What both detectors share: the loop over chunks, and the conversion of lines into predictions."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lae_plugin.constants import DEFAULT_THRESHOLD, LYA
from lae_plugin.detect.chunks import Chunk, read_chunks
from lae_plugin.detect.grid import ARM_PIXELS, Spectra
from lae_plugin.detect.line_flux import Flux, measure_lya_flux
from lae_plugin.detect.matched_filter import Peaks, find_peaks
from lae_plugin.detect.prior import make_priors
from lae_plugin.detect.prior_tensors import PriorTensors
from lae_plugin.detect.sensitivity import estimate_sensitivity
from lae_plugin.detect.source_classes import OUTPUT_CLASSES
from lae_plugin.detect.verdicts import Flag, make_empty_predictions
from lae_plugin.detect.weighted_spectra import WeightedSpectra, pixel_to_wave

MAX_EXCESS_NOISE = 1.25  # above which a row is flagged
MIN_MEASURED_P_LYA = 0.1  # a line at least this likely to be Lya is measured, so that near misses can be inspected
CLASS_NAMES = np.array(["NONE", "OTHER", "AGN", "LAE"])
SOURCE_CLASS_NAMES = np.array([source_class.name for source_class in OUTPUT_CLASSES])


class Lines(NamedTuple):
    """The best line of each spectrum that has one. Only `rows` refers to the chunk; `peaks.row` is in `spectra`."""

    rows: Tensor
    spectra: WeightedSpectra
    peaks: Peaks
    wave: Tensor  # of the red peak, in Angstrom, and its error
    wave_err: Tensor
    fwhm: Tensor
    p_lae: Tensor
    p_lya: Tensor  # that it is Lya, from a galaxy or from an AGN
    is_source: Tensor  # whether it is neither noise nor an artifact
    is_reported: Tensor  # false for a peak that is plainly noise
    class_probabilities: Tensor
    second_wave: Tensor  # the runner-up, or NaN
    second_p_lae: Tensor


class Detector(ABC):
    """A trained model on a device. `z_range` is the range of Z_LYA that it covers."""

    def __init__(self, wave_range: tuple[float, float], device: torch.device) -> None:
        self.device, self.wave_range = device, wave_range
        self.z_range = (wave_range[0] / LYA - 1, wave_range[1] / LYA - 1)

    @abstractmethod
    def find_lines(self, chunk: Chunk) -> Lines | None:
        """Find each spectrum's best line, or None if no spectrum has one."""

    @abstractmethod
    def apply_cuts(self, lines: Lines, lya_flux: Flux) -> tuple[Tensor, Tensor, Tensor]:
        """Return each line's C IV/Lya, whether it is an AGN's, and whether a veto finds that it is not Lya."""

    @abstractmethod
    def estimate_limiting_significance(self, priors: PriorTensors, threshold: float) -> Tensor:
        """Return the significance at which a typical LAE is found half of the time."""

    @torch.inference_mode()
    def classify(
        self, spectra: Spectra, priors: np.ndarray | None = None, threshold: float = DEFAULT_THRESHOLD
    ) -> np.ndarray:
        """Return one row of `verdicts.PREDICTION_DTYPE` for each spectrum. CLASS is LAE where P_LAE > `threshold`.

        `priors` has a row with `prior.PRIOR_COLUMNS` for each spectrum; by default a survey's. Arms beyond the search
        range are read only for the spectra that hold a candidate line.
        """
        predictions = make_empty_predictions(len(spectra))
        priors = make_priors(len(spectra)) if priors is None else priors
        for chunk in read_chunks(spectra, priors, self.wave_range, self.device):
            lacks_data, unit_flux = estimate_sensitivity(chunk)
            flux_limit = unit_flux * self.estimate_limiting_significance(chunk.priors, threshold)
            if lines := self.find_lines(chunk):
                rows, columns = self._describe_lines(lines, threshold)
                for name, column in columns.items():
                    predictions[name][chunk.indices[rows]] = column
            lacks_data, predictions["FLUX_LIMIT"][chunk.indices] = _download([lacks_data, flux_limit])
            skipped = chunk.indices[lacks_data > 0]
            predictions[skipped] = make_empty_predictions(1)
            predictions["CLASS"][skipped], predictions["FLAGS"][skipped] = "SKIPPED", Flag.NO_DATA
        return predictions

    @torch.inference_mode()
    def list_peaks(
        self, spectra: Spectra, z_range: tuple[float, float], min_significance: float = 6.0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row, wavelength (Angstrom) and significance of each spectrum's strongest peaks, unclassified."""
        found = [np.empty((3, 0))]
        for chunk in read_chunks(spectra, make_priors(len(spectra), z_range=z_range), self.wave_range, self.device):
            ends = chunk.priors.search_min, chunk.priors.search_max
            peaks = find_peaks(chunk.spectra, chunk.search, min_significance, *ends)
            row, *values = _download([peaks.row, pixel_to_wave(peaks.pixel), peaks.significance])
            found.append(np.array([chunk.indices[row.astype(int)], *values]))
        row, wave, significance = np.concatenate(found, 1)
        return row.astype(int), wave, significance

    def _describe_lines(self, lines: Lines, threshold: float) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the rows of the chunk that have a line to report, and their columns."""
        noise = lines.peaks.excess_noise
        lya = measure_lya_flux(lines.spectra, lines.peaks.row, lines.wave, lines.fwhm)
        flux = Flux(lya.flux.value, lya.flux.error * noise)
        civ_ratio, is_agn, is_wrong_line = self.apply_cuts(lines, flux)
        is_candidate = lines.p_lya > min(threshold, MIN_MEASURED_P_LYA)
        is_measured = is_candidate & ~is_wrong_line & (flux.value > 0)
        is_agn = is_agn & is_measured & (lines.p_lya > min(threshold, 0.5))
        p_lae = lines.p_lae.nan_to_num(0).where(~is_agn & (is_measured | ~is_candidate), 0)
        measurements = {
            "Z_LYA_ERR": lines.wave_err / LYA,
            "FWHM": lines.fwhm,
            "FLUX": flux.value,
            "FLUX_ERR": flux.error,
            "SNR": lya.snr,
            "CIV_RATIO": civ_ratio,
        }
        flags = {
            Flag.MISSING_ARM: lacks_arm(lines.spectra)[lines.peaks.row],
            Flag.MASKED_LINE: lya.masked,
            Flag.NOISY: noise > MAX_EXCESS_NOISE,
            Flag.WRONG_LINE: is_candidate & is_wrong_line,
        }
        tensors = {name: values.where(is_measured, torch.nan) for name, values in measurements.items()} | {
            "P_LAE": p_lae,
            "Z_LYA": lines.wave / LYA - 1,
            "SIGNIFICANCE": lines.peaks.significance,
            "FLAGS": torch.stack([int(flag) * is_set for flag, is_set in flags.items()]).sum(0),
            "Z_LYA_2": lines.second_wave / LYA - 1,
            "P_LAE_2": lines.second_p_lae,
            "CLASS": torch.stack([lines.is_source.long(), 2 * is_agn, 3 * (p_lae > threshold)]).amax(0),
        }
        is_reported = lines.is_reported | is_candidate
        table = _download([is_reported, lines.rows, *tensors.values(), *lines.class_probabilities.T])
        _, rows, *values = table[:, table[0] > 0]
        columns = dict(zip(tensors, values, strict=False))
        probabilities = np.array(values[len(tensors) :]).T
        is_known = np.isfinite(probabilities[:, 0])
        return rows.astype(int), columns | {
            "CLASS": CLASS_NAMES[columns["CLASS"].astype(int)],
            "SOURCE_CLASS": np.where(is_known, SOURCE_CLASS_NAMES[probabilities.argmax(1)], ""),
            "P_SOURCE_CLASS": probabilities.max(1),
            "CLASS_PROBABILITIES": probabilities,
        }


def _download(columns: list[Tensor]) -> np.ndarray:
    """Return columns of one length as the rows of a float64 array, in one transfer."""
    return torch.stack([column.double() for column in columns]).cpu().numpy()


def lacks_arm(spectra: WeightedSpectra) -> Tensor:
    """Return whether one of the three arms has no data in the pixels that it alone covers."""
    blue, red, infrared = ARM_PIXELS.values()
    ranges = slice(red.start), slice(blue.stop, infrared.start), slice(red.stop, None)
    return torch.stack([spectra.ivar[:, pixels].amax(1) for pixels in ranges]).amin(0) == 0
