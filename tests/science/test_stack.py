import fitsio
import numpy as np
import pytest
from astropy.table import Table

from lae_plugin.cli import main
from lae_plugin.constants import C_KMS, CIII, HEII, LYA, OIII_UV
from lae_plugin.detect.verdicts import Flag
from lae_plugin.science import detections
from lae_plugin.science.catalog import build_catalog
from lae_plugin.science.stack.build import build_stack, shift_to_rest_frame
from lae_plugin.science.stack.composite import IN_WINDOWS, REST_WAVE
from lae_plugin.settings import Settings
from redrock_hooks.errors import InputError
from tests.support.files import write_run
from tests.support.spectra import add_noise, make_gaussian_line, make_lae

Z = np.linspace(2.1, 3.4, 6)


@pytest.fixture(scope="module")
def outdir(tmp_path_factory):
    predictions = {"CLASS": ["LAE"] * 4 + ["AGN"] * 2, "CIV_RATIO": [0, 0.05, 0.1, np.nan, 0.2, 0.5]}
    directory = tmp_path_factory.mktemp("run")
    write_run(directory, Z[:1], add_noise(make_lae(Z[:1]), 5.0), "repeat")
    return write_run(directory, Z, add_noise(make_lae(Z), 0.1), **predictions)


def test_faint_laes_give_their_offset_in_the_form_that_delta_v_takes(tmp_path, capsys):
    rng = np.random.default_rng(0)
    z = rng.uniform(2, 3.5, 80)
    systemic = (1 + z) * (1 + rng.normal(-350, 50, z.size) / C_KMS)
    weak = {HEII: 3, OIII_UV[1]: 3, CIII[0]: 3, CIII[1]: 2}
    flux = make_lae(z, ew=np.resize([60, 1e6], (z.size, 1))) + sum(
        f * make_gaussian_line(wave * systemic) for wave, f in weak.items()
    )
    assert main(["stack", str(write_run(tmp_path, z, add_noise(flux, 0.5))), "-o", str(tmp_path / "stack.fits")]) == 0
    composite, offsets, bins = (Table.read(tmp_path / "stack.fits", hdu) for hdu in ("COMPOSITE", "OFFSETS", "BINS"))

    assert list(offsets["LINE"]) == ["HEII", "OIII", "CIII", "MEAN"]
    assert offsets["DELTA_V_ERR"][-1] < 20
    assert offsets["DELTA_V"][-1] == pytest.approx(-350, abs=3 * offsets["DELTA_V_ERR"][-1])
    assert f"MEAN  {offsets['DELTA_V'][-1]:5.0f} +-" in capsys.readouterr().out
    assert (bins["NSPEC"][0], bins["NFAINT"][0] >= 40) == (80, True)

    wave, flux, error = (np.ma.filled(composite[name], np.nan) for name in ("WAVE", "FLUX", "FLUX_ERR"))
    assert (wave[0], wave[1] - wave[0], wave[-1]) == pytest.approx((788.62, 0.267, 3316.62), rel=1e-4)
    assert wave[np.nanargmax(flux)] == pytest.approx(LYA, abs=0.3)
    assert np.median(flux[IN_WINDOWS]) == pytest.approx(1)
    line_free = (wave > 1700) & (wave < 1850)
    assert np.std(flux[line_free]) == pytest.approx(np.mean(error[line_free]), rel=0.2)


def test_the_ciii_doublet_of_agn_gives_no_offset_and_stays_out_of_the_mean(tmp_path, capsys):
    z = np.linspace(2.1, 3.4, 30)
    systemic = (1 + z) * (1 - 250 / C_KMS)
    fluxes = {HEII: 3, CIII[0]: 1, CIII[1]: 9}  # dense gas
    flux = make_lae(z) + sum(f * make_gaussian_line(wave * systemic) for wave, f in fluxes.items())
    outdir = write_run(tmp_path, z, add_noise(flux, 0.1), CLASS="AGN")
    assert main(["stack", str(outdir), "-o", str(tmp_path / "stack.fits"), "--class", "agn"]) == 0
    heii, _, ciii, mean = fitsio.read(tmp_path / "stack.fits", "OFFSETS")
    assert (np.isnan(ciii["DELTA_V"]), ciii["SIGNIFICANCE"] > 10) == (True, True)
    assert mean["DELTA_V"] == pytest.approx(heii["DELTA_V"]) == pytest.approx(-250, abs=30)
    assert "CIII  not measurable in AGN" in capsys.readouterr().out


def test_bins_split_the_best_spectra_and_may_be_empty(outdir, tmp_path, caplog, capsys):
    options = ["--class", "all", "--by", "civ_ratio", "--bins", "-1", "0", "0.15", "inf"]
    assert main(["stack", str(outdir), "-o", str(tmp_path / "stack.fits"), *options]) == 0
    composite, bins = (Table.read(tmp_path / "stack.fits", hdu) for hdu in ("COMPOSITE", "BINS"))
    assert list(bins["NSPEC"]) == [0, 3, 2]
    assert [composite["NSPEC"][composite["BIN"] == number].max() for number in bins["BIN"]] == [0, 3, 2]
    assert "1 spectra have no CIV_RATIO" in caplog.text
    assert capsys.readouterr().out.count("Too few to measure offsets") == 3


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"class_name": "AGN"}, [2]),
        ({"by": "Z_LYA", "bins": 2}, [2, 2]),
        ({"class_name": "all", "by": "CLASS"}, [2, 4]),
    ],
)
def test_a_class_a_number_of_bins_or_a_text_column_chooses_the_spectra(outdir, options, counts):
    assert list(build_stack(outdir, **options).bins["NSPEC"]) == counts


@pytest.mark.parametrize(
    "options",
    ["--by MASS", "--bins 3", "--by EW --bins 0", "--by EW --bins 2.5", "--by EW --bins 9 1", "--by CLASS --bins 2"],
)
def test_invalid_bins_are_rejected(outdir, tmp_path, options):
    assert main(["stack", str(outdir), "-o", str(tmp_path / "stack.fits"), *options.split()]) == 2


@pytest.mark.parametrize(("command", "status"), [("stack", 1), ("report", 1), ("catalog", 0)])
def test_more_spectra_than_the_limit_are_rejected(outdir, tmp_path, monkeypatch, capsys, command, status):
    monkeypatch.setattr(detections, "MAX_SPECTRA_IN_MEMORY", 6)
    assert main([command, str(outdir), "-o", str(tmp_path / "result.fits")]) == status
    assert ("7 detections are over the limit of 6" in capsys.readouterr().err) == bool(status)


def test_one_detection_is_its_own_composite_without_errors(tmp_path):
    stack = build_stack(write_run(tmp_path, Z[:1], add_noise(make_lae(Z[:1]), 0.1)), by="EW")
    assert stack.composite["WAVE"][np.nanargmax(stack.composite["FLUX"])] == pytest.approx(LYA, abs=0.3)
    assert np.isnan(stack.composite["FLUX_ERR"]).all()
    assert np.isnan(stack.offsets["DELTA_V"]).all()


@pytest.mark.parametrize(
    "run", [{"CLASS": "NONE"}, {"CLASS": "AGN"}, {"FLAGS": Flag.KEPT_REDROCK}, {"FLAGS": Flag.KEPT_QUASAR}]
)
def test_nothing_to_stack_is_an_error(tmp_path, run, capsys):
    outdir = write_run(tmp_path, Z[-1:], add_noise(make_lae(Z[-1:]), 0.1), **run)
    assert main(["stack", str(outdir), "-o", str(tmp_path / "stack.fits")]) == 1
    assert f"{outdir}: no LAE to stack" in capsys.readouterr().err
    assert not (tmp_path / "stack.fits").exists()


def test_a_spectrum_is_normalized_alike_at_every_redshift(tmp_path):
    z = np.array([2.5, 4.0, 5.0, 5.6, 6.0])
    outdir = write_run(tmp_path, z, add_noise(make_lae(z), 1e-4), settings=Settings(z_range=(1.97, 6.0)))
    (frames,) = detections.map_detections(outdir, shift_to_rest_frame)
    levels = [frame.flux[REST_WAVE.searchsorted(1350)] for frame in frames]
    assert levels == pytest.approx([levels[0]] * z.size, rel=0.02)


def test_a_spectrum_without_data_redward_of_lya_is_excluded(tmp_path, caplog):
    z = np.array([2.5, 3.55])
    assert build_stack(write_run(tmp_path, z, add_noise(make_lae(z), 0.1), arms="B")).bins["NSPEC"][0] == 1
    assert "1 spectra have no data in the normalization windows" in caplog.text


@pytest.fixture(scope="module")
def offset_run(tmp_path_factory):
    """LAEs whose offset is -50 km/s - 0.6 FWHM, their stack in two bins of FWHM, and their systemic redshifts."""
    directory, rng = tmp_path_factory.mktemp("offsets"), np.random.default_rng(0)
    z, fwhm = rng.uniform(2.2, 3.2, 50), np.resize([250.0, 500.0], 50) + rng.normal(0, 10, 50)
    systemic = (1 + z) * (1 - (50 + 0.6 * fwhm) / C_KMS)
    flux = make_lae(z) + 4 * make_gaussian_line(HEII * systemic) + 4 * make_gaussian_line(OIII_UV[1] * systemic)
    outdir = write_run(directory, z, add_noise(flux, 0.1), FWHM=fwhm)
    build_stack(outdir, directory / "stack.fits", by="FWHM", bins=2)
    return outdir, directory / "stack.fits", systemic - 1


@pytest.mark.parametrize("stack_version", [1, 2])
def test_offsets_by_width_give_each_laes_systemic_redshift(offset_run, tmp_path, stack_version):
    outdir, stack_path, z_sys = offset_run
    if stack_version == 1:
        bins, offsets = (Table.read(stack_path, hdu) for hdu in ("BINS", "OFFSETS"))
        bins.remove_column("MEDIAN")
        bins.meta["STACKVER"], stack_path = 1, tmp_path / "stack.fits"
        bins.write(stack_path)
        offsets.write(stack_path, append=True)
    assert main(["catalog", str(outdir), "-o", str(tmp_path / "laes.fits"), "--offsets", str(stack_path)]) == 0
    catalog = Table.read(tmp_path / "laes.fits")
    assert catalog.meta["DV_SLOPE"] == pytest.approx(-0.6, abs=0.06)
    assert abs(C_KMS * (catalog["Z_SYS_PROFILE"] - z_sys) / (1 + z_sys)).max() < 15
    error = C_KMS * catalog["Z_SYS_PROFILE_ERR"] / (1 + z_sys)
    assert 60 < error.min() <= error.max() < 90
    np.testing.assert_array_equal(catalog["Z_SYS"], build_catalog(outdir)["Z_SYS"])


def test_offsets_need_a_stack_by_width_with_two_measured_bins(offset_run, tmp_path):
    outdir, stack_path, _ = offset_run
    with pytest.raises(InputError, match=r"lae-0\.fits: is not a stack of LAEs by FWHM"):
        build_catalog(outdir, offsets=outdir / "lae-0.fits")
    (path := tmp_path / "stack.fits").write_bytes(stack_path.read_bytes())
    with fitsio.FITS(path, "rw") as hdus:
        hdus["OFFSETS"].write_column("DELTA_V", np.r_[np.full(4, -200.0), np.full(4, np.nan)])
    with pytest.raises(InputError, match="1 of its bins have an offset"):
        build_catalog(outdir, offsets=path)
