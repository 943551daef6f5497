"""The curves on a detection's card: its spectrum, the LAE model and Redrock's."""

import contextlib
import functools
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from desiutil.depend import getdep, hasdep
from redrock import igm, templates

from lae_plugin.detect.grid import LSF_SIGMA, MERGED_WAVE, PIXEL
from lae_plugin.report.page.encoding import encode_spectrum
from lae_plugin.science.detections import DetectionChunk
from lae_plugin.spectral_model.fit import fit_template
from lae_plugin.spectral_model.model import compute_model_spectrum
from redrock_hooks.io.coadd import Coadd
from redrock_hooks.io.fits import open_fits
from redrock_hooks.io.templates import list_templates, make_template_cards

# Models are drawn at DESI's usual resolution, as the merged spectrum has no matrix of its own.
_KERNEL = np.exp(-0.5 * (np.arange(-4, 5) * PIXEL / LSF_SIGMA) ** 2)
_KERNEL /= _KERNEL.sum()


class ModelUnavailableError(Exception):
    """Redrock's model cannot be rebuilt. The card shows the message."""


def encode_card_spectra(detections: DetectionChunk) -> list[dict[str, Any]]:
    """Encode each detection's curves. "note" gives the reason if Redrock's model is absent."""
    spectra = []
    files = _find_template_files(detections.sidecar.redrock) if detections.sidecar.redrock else {}
    for i, lae_model in enumerate(fit_lae_models(detections.coadd, detections.table["Z_LYA"])):
        models, note = {"lae_model": lae_model}, ""
        fit = None if detections.redrock is None else detections.redrock[i]
        try:
            models["redrock_model"] = np.convolve(compute_redrock_model(fit, files), _KERNEL, "same")
        except ModelUnavailableError as error:
            note = str(error)
        spectra.append(encode_spectrum(detections.flux[i], detections.ivar[i], models) | {"note": note})
    return spectra


def fit_lae_models(spectra: Coadd, z_lya: np.ndarray) -> list[np.ndarray]:
    """Return the best fit of the LAE template to each spectrum, on MERGED_WAVE."""
    fits = zip(fit_template(spectra, z_lya)["COEFF"], z_lya, strict=True)
    return [np.convolve(compute_model_spectrum(coeff, z, MERGED_WAVE), _KERNEL, "same") for coeff, z in fits]


def compute_redrock_model(fit: np.void | None, files: Mapping[str, str]) -> np.ndarray:
    """Evaluate a row of REDSHIFTS on MERGED_WAVE. `files` maps each of Redrock's full types to its template."""
    if fit is None:
        raise ModelUnavailableError("no redrock file")
    row: dict[str, Any] = dict(zip(fit.dtype.names or (), fit.item(), strict=True))
    if row.get("FITMETHOD", "").startswith("ARCH"):
        raise ModelUnavailableError("fitted with archetypes")
    name = files.get(templates.make_fulltype(row["SPECTYPE"], row.get("SUBTYPE")))
    if name is None:
        raise ModelUnavailableError("the redrock file names no template")
    template = _load_template(name)
    if template is None:
        raise ModelUnavailableError(f"cannot read {Path(name).name}")
    try:
        coeff = np.asarray_chkfinite(row["COEFF"], "f8").ravel()
        flux = template.eval(coeff, MERGED_WAVE, float(np.asarray_chkfinite(row["Z"])))
    except ValueError:
        raise ModelUnavailableError("the fit does not match its template") from None
    # The fit included the forest's absorption, which `eval` leaves out.
    return flux * igm.transmission_Lyman(row["Z"], MERGED_WAVE, model=template.igm_model)


def _find_template_files(redrock: Path) -> dict[str, str]:
    """Find the template versions that the header names: COEFF is invalid with any other basis.

    The search order is the directory that the fit used, then the current $RR_TEMPLATE_DIR.
    """
    with open_fits(redrock) as (hdus, _):
        header = hdus[0].read_header()
    files, fit_directory = {}, str(getdep(header, "RR_TEMPLATE_DIR")) if hasdep(header, "RR_TEMPLATE_DIR") else None
    for template in list_templates(header).values():
        cards = make_template_cards([template])
        with contextlib.suppress(ValueError):  # an old header may give neither file nor version
            (old,), (new,) = (templates.header2templatefiles(cards, root) for root in (fit_directory, None))
            files[template.name] = old if os.access(old, os.R_OK) else new
    return files


@functools.cache
def _load_template(path: str) -> templates.Template | None:
    """Return None for a missing or corrupt file, on which astropy raises many exception types."""
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        return templates.Template(path)
    return None
