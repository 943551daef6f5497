"""Axis and legend labels of the forest's plots."""

LABELS = {
    "log_mass": "log stellar mass",
    "log_sfr": "log star formation rate",
    "ebv": "E(B-V)",
    "re_kpc": "half-light radius [kpc]",
    "sersic_n": "Sérsic index",
    "axis_ratio": "axis ratio",
    "z": "redshift",
}


def format_label(name: str) -> str:
    """A column's or survey's name as plain text: Matplotlib parses $ as mathtext, and hides a leading _."""
    return LABELS.get(name, name.replace("$", r"\$").lstrip("_"))
