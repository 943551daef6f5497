"""The check that precedes every write to a path that the user chose."""

from pathlib import Path

from redrock_hooks.errors import UsageError

FIGURE_SOURCE = "redrock-lae"  # the value of the PNG text chunk "Source" that `save_figure` writes


def check_output(path: Path | str, *inputs: object, overwrite: bool = False) -> None:
    """Raise UsageError if writing `path` would replace an input, or any file unless `overwrite` is set.

    `inputs` are the command's inputs; those that are not paths are ignored. As in astropy, an empty file is replaced.
    """
    path = Path(path)
    if path.is_dir():
        raise UsageError(f"{path} is a directory; output must be a file name")
    if not path.exists():
        return
    if any(isinstance(source, Path | str) and Path(source).exists() and path.samefile(source) for source in inputs):
        raise UsageError(f"{path} is an input; choose another name for the output")
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file; choose another name for the output")
    if path.stat().st_size and not overwrite:
        raise UsageError(f"{path} exists; use --overwrite (overwrite=True in Python) to replace it")


def check_figure_output(path: Path, overwrite: bool = False) -> None:
    """As `check_output`, except that a PNG file from `save_figure` may always be replaced."""
    if path.is_file():
        with path.open("rb") as file:
            overwrite |= f"tEXtSource\0{FIGURE_SOURCE}".encode() in file.read(1024)
    check_output(path, overwrite=overwrite)
