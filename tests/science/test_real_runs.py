import shutil

import numpy as np
import pytest
from astropy.table import Table, join

from lae_plugin.cli import main
from lae_plugin.demo.templates import write_stub_templates
from lae_plugin.science.catalog.build import build_catalog
from lae_plugin.science.detections import map_detections
from lae_plugin.training.mock import write_mock
from redrock_hooks import rrdesi
from redrock_hooks.errors import InputError


def test_a_simulated_production_gives_its_fluxes_and_redrocks_original_fits(tmp_path):
    (coadd,) = write_mock(tmp_path / "mock", n=150, seed=3, lae_rate=0.9)
    assert main(["run", str(tmp_path / "mock"), "-o", str(tmp_path / "out")]) == 0
    catalog = build_catalog(tmp_path / "out")
    assert set(catalog["SURVEY", "PROGRAM", "SPGRP"].iterrows()) == {("main", "dark", "healpix")}

    truth = Table.read(tmp_path / "mock/truth.fits", mask_invalid=False)
    bright = join(
        catalog, truth[truth["SNR"] > 5], "TARGETID", table_names=["MEASURED", "TRUE"], metadata_conflicts="silent"
    )
    assert len(bright) > 30
    # The simulator's lines are not dimmed by the dust that its fibermap lists.
    ratio = bright["FLUX_MEASURED"] * bright["MW_TRANSMISSION"] / bright["FLUX_TRUE"]
    assert np.median(ratio) == pytest.approx(1, abs=0.05)

    fits = Table.read(coadd.with_name(coadd.name.replace("coadd", "redrock")), "REDSHIFTS")[catalog["ROW"]]
    assert list(catalog["RR_Z"]) == list(fits["Z"])
    assert {"", "Lya", "[O II]"} <= set(catalog["RR_LINE"])


def test_a_fit_of_several_files_is_measured_on_all_of_them(tmp_path, monkeypatch):
    monkeypatch.setenv("RR_TEMPLATE_DIR", str(write_stub_templates(tmp_path / "templates")))
    first, second = write_mock(tmp_path / "mock", n=6, seed=2, lae_rate=0.95, per_file=3, depth=50)
    again = shutil.copy(first, tmp_path)
    infiles = [str(path) for path in (first, second, again)]
    rrdesi(["--plugins", "lae", "--mp", "1", "-i", *infiles, "-o", str(tmp_path / "out/redrock-x.fits")])
    assert main(["run", str(tmp_path / "mock"), "-o", str(tmp_path / "single")]) == 0

    def sum_weights(outdir):
        parts = map_detections(
            outdir, lambda chunk: dict(zip(chunk.fibermap["TARGETID"], chunk.ivar.sum(1), strict=True))
        )
        return {target: weight for part in parts for target, weight in part.items()}

    together, single = sum_weights(tmp_path / "out"), sum_weights(tmp_path / "single")
    twice = Table.read(first, "FIBERMAP")["TARGETID"]
    assert {target in twice for target in single} == {True, False}
    for target, weight in single.items():
        assert together[target] == pytest.approx(weight * (2 if target in twice else 1), rel=1e-4)
    assert np.isfinite(build_catalog(tmp_path / "out")["TARGET_RA"]).all()

    # A file of the same name must not replace a missing one.
    shutil.copy(again, tmp_path / "out")
    first.unlink()
    with pytest.raises(InputError, match="has moved or is gone"):
        build_catalog(tmp_path / "out")


def test_the_real_lae_is_measured(shared, tmp_path):
    assert main(["run", str(shared / "real/coadds/coadd-special-dark-27247.fits"), "-o", str(tmp_path)]) == 0
    (row,) = build_catalog(tmp_path)
    assert (row["TARGETID"], row["CLASS"], row["RR_SPECTYPE"]) == (39089837499744649, "LAE", "GALAXY")
    assert (row["RR_Z"], row["Z_LYA"]) == pytest.approx((0.007, 3.148), abs=0.002)
    assert row["RR_LINE"] == "[O III]"
    assert 1e42 < row["LUMINOSITY"] < 1e44
    assert row["EW"] > 20
    assert np.isfinite([row[name] for name in ("TARGET_RA", "FWHM_ERR", "ASYMMETRY_ERR", "BLUE_RATIO_ERR")]).all()
