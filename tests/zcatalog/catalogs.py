"""Small productions without spectra, the outputs of a run on them, and their version 1 catalogs."""

import fitsio
import numpy as np
from astropy.table import Table, vstack
from desispec.zcatalog import find_primary_spectra

from lae_plugin import sidecar
from lae_plugin.detect.verdicts import Flag, make_empty_predictions
from lae_plugin.settings import Settings
from redrock_hooks.hookspecs import Result
from redrock_hooks.io.redrock import read_redrock, replace_rows
from redrock_hooks.io.sidecar import serialize_sidecar
from redrock_hooks.io.templates import TemplateFile

ELG_BIT, QSO_BIT = 2, 4
BASE = 39627000000000000
QUASARNET = ["C_LYA", "C_CIV", "C_CIII", "C_MgII", "C_Hbeta", "C_Halpha"]


def make_table(targetid, **columns):
    rows = Table({"TARGETID": targetid})
    for name, values in columns.items():
        rows[name] = values
    return rows


def name_healpix(survey, program, pixel):
    header = {"SPGRP": "healpix", "SPGRPVAL": pixel, "HPXPIXEL": pixel, "SURVEY": survey, "PROGRAM": program}
    return f"{survey}-{program}-{pixel}", header


def name_tile(group, tileid, night, expid=7, petal=0):
    suffixes = {"cumulative": f"thru{night}", "pernight": night, "perexp": f"exp{expid:08d}"}
    suffix = suffixes.get(group, f"{group}-{night}")
    header = {"SPGRP": group, "SPGRPVAL": night, "TILEID": tileid, "NIGHT": night, "EXPID": expid, "PETAL": petal}
    return f"{petal}-{tileid}-{suffix}", header | {"PROGRAM": "dark"}


class Production:
    """Redrock's files go to `stock`, with DESI's afterburners, and the run's to `out`."""

    def __init__(self, directory, seed=0):
        self.stock, self.out, self.rng, self.rows = (
            directory / "stock",
            directory / "out",
            np.random.default_rng(seed),
            [],
        )
        self.stock.mkdir(parents=True)
        self.out.mkdir()

    def add(
        self, coadd, targets, laes=(), *, run=True, zwarn=None, depth=None, quasars=(), status=0, bits=ELG_BIT | QSO_BIT
    ):
        """A coadd of `targets`, small numbers, whose rows `laes` are LAEs. Returns the new Z of each row, or NaN."""
        (label, header), rng, n = coadd, self.rng, len(targets)
        targetid = BASE + np.asarray(targets)
        fit = {
            "Z": rng.uniform(0, 1.4, n),
            "ZERR": 1e-4,
            "ZWARN": rng.choice([0, 4], n) if zwarn is None else zwarn,
            "CHI2": 8000.0,
            "COEFF": np.ones((n, 10)),
            "SPECTYPE": "GALAXY",
            "SUBTYPE": "X",
            "DELTACHI2": 100.0,
        }
        redshifts = make_table(targetid, **fit, NCOEFF=10, FITMETHOD="NMF")
        positions = dict.fromkeys(
            ["TARGET_RA", "TARGET_DEC", "PLATE_RA", "PLATE_DEC", "MEAN_PSF_TO_FIBER_SPECFLUX"], 1.0
        )
        targeting = dict.fromkeys(["DESI_TARGET", "SV3_DESI_TARGET"], bits)
        fibermap = make_table(
            targetid, COADD_FIBERSTATUS=status, OBJTYPE="TGT", DESINAME="J", RELEASE=9, **positions, **targeting
        )
        exposures = make_table(
            targetid, TILEID=header.get("TILEID", 1), NIGHT=20220101, PSF_TO_FIBER_SPECFLUX=1.0, **positions
        )
        tsnr2 = make_table(targetid, TSNR2_LRG=rng.uniform(10, 99, n) if depth is None else np.array(depth, float))
        with fitsio.FITS(self.stock / f"redrock-{label}.fits", "rw") as out:
            out.write(None, header=header | {"TEMNAM00": "GALAXY"})
            for name, rows in zip(
                ["REDSHIFTS", "FIBERMAP", "EXP_FIBERMAP", "TSNR2"], [redshifts, fibermap, exposures, tsnr2], strict=True
            ):
                out.write(rows.as_array(), extname=name)
        is_quasar = np.isin(np.arange(n), quasars)
        rerun = {f"{name}_NEW": value for name, value in (fit | {"Z": 2.5, "ZWARN": 0, "SPECTYPE": "QSO"}).items()}
        confidences = dict.fromkeys(QUASARNET, 0.5) | {"C_CIV": np.where(is_quasar, 0.995, 0.98)}
        afterburners = {
            ("emline", "EMLINEFIT"): make_table(targetid, OII_FLUX=50.0, OII_FLUX_IVAR=1.0),
            ("qso_mgii", "MGII"): make_table(targetid, IS_QSO_MGII=False),
            ("qso_qn", "QN_RR"): make_table(targetid, IS_QSO_QN_NEW_RR=is_quasar, **confidences, **rerun),
        }
        for (prefix, extname), rows in afterburners.items():
            fitsio.write(self.stock / f"{prefix}-{label}.fits", rows.as_array(), extname=extname)
            (self.out / f"{prefix}-{label}.fits").symlink_to(self.stock / f"{prefix}-{label}.fits")
        z = self.run(coadd, laes) if run else np.full(n, np.nan)
        keys = {
            name: header[name]
            for name in ("SURVEY", "PROGRAM", "TILEID", "NIGHT", "EXPID", "SPGRPVAL")
            if name in header
        }
        keys |= {"HEALPIX": header.get("HPXPIXEL", 0), "LASTNIGHT": header.get("NIGHT", 0), "TRUE_Z": z}
        self.rows.append(make_table(targetid, **keys, **redshifts.columns[1:], TSNR2_LRG=tsnr2["TSNR2_LRG"]))
        return z

    def run(self, coadd, laes, settings=Settings(), kept=()):  # noqa: B008
        (label, header), laes = coadd, np.asarray(laes, int)
        redrock = read_redrock(self.stock / f"redrock-{label}.fits")
        predictions = make_empty_predictions(len(redrock.original))
        predictions["CLASS"][laes], predictions["P_LAE"][laes] = "LAE", 0.9
        predictions["Z_LYA"][laes] = self.rng.uniform(2, 3.5, len(laes))
        predictions["FLAGS"][list(kept)], laes = Flag.KEPT_REDROCK, laes[~np.isin(laes, kept)]
        predictions["SOURCE_CLASS"][laes], predictions["FLUX_LIMIT"] = "LAE", 4.5
        rows = sidecar.make_sidecar_table(redrock.original["TARGETID"], predictions, settings.delta_v)
        fit = {"Z": rows["Z_SYS"][laes], "ZWARN": 0, "SPECTYPE": "LAE", "SUBTYPE": "", "COEFF": [[5, 6, 7, 8]]}
        redshifts = replace_rows(redrock.original, laes, fit | {"NCOEFF": 4, "FITMETHOD": "PCA", "DELTACHI2": 60.0})
        template = TemplateFile("LAE", "1", self.out / "template-lae-0.fits")
        (self.out / redrock.path.name).write_bytes(redrock.serialize_with_rows(redshifts, laes, [template]))
        cards = {**sidecar.make_header_cards(settings, "abc"), **header, "COADD": "/gone", "REDROCK": redrock.path.name}
        (self.out / f"lae-{label}.fits").write_bytes(serialize_sidecar("lae", Result(rows), cards))
        return rows["Z_SYS"]

    def write_version_1(self, name, keys, header=None, order=slice(None)):
        """Write a catalog with the key columns `keys`. Its column TRUE_Z is the Z that an LAE's row should get."""
        rows = vstack(self.rows)[order]
        groups = {"ZCAT": np.ones(len(rows), bool)}
        if "SURVEY" in keys:
            groups |= {"MAIN": rows["SURVEY"] == "main", "SV": np.char.startswith(rows["SURVEY"], "sv")}
        for prefix, members in groups.items():
            if members.any():
                rows[f"{prefix}_PRIMARY"] = False
                rows[f"{prefix}_PRIMARY"][members] = find_primary_spectra(rows[members])[1]
        every_key = {"SURVEY", "PROGRAM", "HEALPIX", "TILEID", "NIGHT", "LASTNIGHT", "EXPID", "SPGRPVAL"}
        rows.remove_columns(every_key & set(rows.colnames) - set(keys))
        path = self.stock.parent / name
        with fitsio.FITS(path, "rw", clobber=True) as out:
            out.write(rows.as_array(), extname="ZCATALOG", header=header)
            out.write(make_table(rows["TARGETID"], EXPID=5).as_array(), extname="EXP_FIBERMAP")
            for hdu in out:
                hdu.write_checksum()
        return path
