"""Redrock's own `rrdesi`, followed by the plugins on the files that it wrote."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from redrock_hooks.batch import make_batch
from redrock_hooks.cli.options import format_help, parse_redrock_paths, split_options
from redrock_hooks.errors import InputError, UsageError, format_error
from redrock_hooks.io.atomic import write_atomically
from redrock_hooks.io.coadd import open_coadd
from redrock_hooks.io.hdus import open_hdus
from redrock_hooks.io.paths import check_output_directory, replace_prefix
from redrock_hooks.io.redrock import read_redrock
from redrock_hooks.io.sidecar import format_file_version, make_provenance_cards
from redrock_hooks.manager import Plugin, run_plugins
from redrock_hooks.outputs import OutputPaths, write_outputs
from redrock_hooks.parallel.mpi import Comm, get_local_rank, is_root, run_on_all_ranks, run_on_root
from redrock_hooks.parallel.resources import choose_device, limit_threads


def run_rrdesi(argv: Sequence[str] | None, comm: Comm) -> None:
    """See `redrock_hooks.rrdesi`."""
    argv = [str(argument) for argument in (sys.argv[1:] if argv is None else argv)]
    plugins, options, redrock_args = run_on_all_ranks(comm, lambda: split_options(argv))
    if options.plugins_stock_outfile and not plugins:
        raise UsageError("--plugins-stock-outfile needs --plugins")
    if not plugins or {"-h", "--help"} & set(redrock_args):
        _run_redrock(redrock_args, comm)
        return

    parse_redrock_paths(redrock_args, options)
    sidecars = [options.outfile.with_name(replace_prefix(options.outfile, plugin.name)) for plugin in plugins]
    model = (options.model, options.model) if options.model else None
    paths, local_rank = (
        OutputPaths(options.outfile.parent.resolve(), sidecars, options.outfile, model),
        get_local_rank(comm),
    )
    sources = run_on_root(comm, lambda: _check_files(options, sidecars))
    plugins = run_on_all_ranks(comm, lambda: [plugin.configure(options).describe() for plugin in plugins])
    device = run_on_all_ranks(comm, lambda: choose_device(options.plugins_device, local_rank))
    plugins = run_on_all_ranks(comm, lambda: [plugin.set_up(device) for plugin in plugins])

    try:
        _run_redrock(redrock_args, comm)
    except Exception as error:  # Redrock has printed the traceback
        raise InputError(f"Redrock failed, so no plugin ran: {format_error(error)}") from error
    try:
        _run_stage(options, paths, sources, plugins, comm)
    except Exception as error:
        raise InputError(f"{format_error(error)}. Redrock's own fit is kept in {options.outfile}") from error


def _run_redrock(redrock_args: list[str], comm: Comm) -> None:
    from redrock.external.desi import rrdesi

    vars(np).setdefault("NaN", np.nan)  # Redrock 0.21's tophat prior uses this name, which NumPy 2 removed
    try:
        rrdesi(redrock_args, comm)
    except SystemExit:
        if {"-h", "--help"} & set(redrock_args) and is_root(comm):
            print(f"\n{format_help()}")
        raise


def _check_files(options: argparse.Namespace, sidecars: list[Path]) -> list[tuple[Path, str]]:
    """Check the outputs' paths and the inputs, and return each input's resolved path and version."""
    outputs = [*filter(None, [options.outfile, options.model]), *sidecars]
    for path in outputs:
        check_output_directory(path.parent)
    if stock_outfile := options.plugins_stock_outfile:  # it is Redrock's own, so the daily production may hold it
        if stock_outfile.is_dir():
            raise UsageError(f"--plugins-stock-outfile must name a file, got the directory {stock_outfile}")
        outputs.append(stock_outfile)
    for index, path in enumerate(outputs):
        others = [*options.infiles, *filter(None, [options.priors, options.details]), *outputs[:index]]
        if path.resolve() in [other.resolve() for other in others]:
            raise UsageError(f"the output {path} would overwrite another file of this run")
    for path in options.infiles:
        with open_coadd(path):
            pass
    return [(path.resolve(), format_file_version(path.stat())) for path in options.infiles]


def _run_stage(
    options: argparse.Namespace,
    paths: OutputPaths,
    sources: list[tuple[Path, str]],
    plugins: Sequence[Plugin],
    comm: Comm,
) -> None:
    def read_fits() -> tuple[np.ndarray, np.ndarray]:
        for path in paths.sidecars:
            path.unlink(missing_ok=True)  # it describes the file that Redrock has just replaced
        if options.plugins_stock_outfile:
            write_atomically(options.plugins_stock_outfile, options.outfile.read_bytes())
        with open_hdus(options.outfile) as file:  # Redrock's fibermap is coadded, also for per-exposure input
            return read_redrock(options.outfile).original, file.read_target_table("FIBERMAP")

    def write_files() -> None:
        cards = make_provenance_cards(coadds[0].header, sources, options.outfile)
        write_outputs(paths, batch.spectra, read_redrock(options.outfile), results, lambda *_: cards)
        for path, (plugin, result) in zip(paths.sidecars, results.results, strict=True):
            counts = "".join(f", {count} {name}" for name, count in result.counts.items())
            print(f"Plugin {plugin.name}: {len(batch)} spectra{counts}; wrote {path}")

    # Ranks that returned early because of --max-gpuprocs wait here for the fit.
    redshifts, fibermap = run_on_root(comm, read_fits)
    if comm is not None and "OMP_NUM_THREADS" not in os.environ:
        limit_threads()
    with ExitStack() as stack:
        coadds = run_on_all_ranks(comm, lambda: [stack.enter_context(open_coadd(path)) for path in options.infiles])
        batch = make_batch(coadds, redshifts, fibermap)
        results = run_plugins(plugins, batch, comm)
        run_on_root(comm, write_files)
