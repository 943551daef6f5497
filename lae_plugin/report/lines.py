"""The spectral lines that the report labels, and the companions of each identification of a detected line."""

# ruff: noqa: RUF001

from lae_plugin import constants as rest

LINES = {  # vacuum rest wavelengths in Angstrom
    "Lyβ": (rest.LYB,),
    "Lyα": (rest.LYA,),
    "N V": rest.NV,
    "Si IV": rest.SIIV,
    "C IV": rest.CIV,
    "He II": (rest.HEII,),
    "O III]": rest.OIII_UV,
    "C III]": rest.CIII,
    "Mg II": rest.MGII,
    "[Ne V]": (rest.NEV,),
    "[O II]": rest.OII,
    "[Ne III]": (rest.NEIII,),
    "Hδ": (rest.HDELTA,),
    "Hγ": (rest.HGAMMA,),
    "Hβ": (rest.HBETA,),
    "[O III] 4960": rest.OIII[:1],
    "[O III]": rest.OIII[1:],
    "Hα": (rest.HALPHA,),
    "[N II]": rest.NII[1:],
    "[S II]": rest.SII,
}

INTERSTELLAR_LINES = [  # seen only in composites
    ("Si II", 1260.42), ("O I", 1302.17), ("C II", 1334.53), ("Si II", 1526.71), ("Fe II", 2344.21), ("Fe II", 2382.76),
    ("Fe II", 2586.65), ("Fe II", 2600.17),
]  # fmt: skip

COMPANION_LINES = {  # for each line identification, Lya first
    "Lyα": ("N V", "C IV", "He II", "C III]"),
    "[O II]": ("[Ne III]", "Hβ", "[O III]", "Hα"),
    "[O III]": ("[O II]", "Hβ", "[O III] 4960", "Hα"),
    "Hβ": ("Hδ", "Hγ", "[O III]", "Hα"),
    "Hα": ("[O II]", "[O III]", "[N II]", "[S II]"),
    "C IV": ("Lyα", "He II", "C III]", "Mg II"),
    "He II": ("Lyα", "C IV", "C III]", "Mg II"),
    "C III]": ("C IV", "He II", "Mg II", "[O II]"),
    "Mg II": ("[Ne V]", "[O II]", "[Ne III]", "[O III]"),
}
