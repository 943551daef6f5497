"""Loading plugins, and running them on a batch."""

import argparse
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from typing import Any, Self

import numpy as np
import pluggy

from redrock_hooks import hookspecs
from redrock_hooks.batch import describe_layout, join_batches
from redrock_hooks.errors import InputError, UsageError, format_error
from redrock_hooks.hookspecs import Batch, Cards, Result
from redrock_hooks.io.redrock import replace_rows, widen_coefficients
from redrock_hooks.parallel.mpi import Comm, run_on_all_ranks, run_on_root

GROUP = "redrock"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plugin:
    """One plugin's hooks, with the values of `redrock_configure`, `redrock_describe` and `redrock_setup`."""

    name: str
    hook: pluggy.HookRelay
    options: Any = None
    header: Cards = field(default_factory=dict)
    state: Any = None

    def configure(self, arguments: argparse.Namespace | None) -> Self:
        options = self.hook.redrock_configure(options=arguments)
        return replace(self, options=arguments if options is None else options)

    def describe(self) -> Self:
        return replace(self, header=self.hook.redrock_describe(options=self.options) or {})

    def set_up(self, device: str) -> Self:
        return replace(self, state=self.hook.redrock_setup(options=self.options, device=device))


def list_installed_plugins() -> list[str]:
    """Return the names in the entry-point group, without importing them."""
    return sorted(entry_points(group=GROUP).names)


def load_plugin(name: str, options: Any = None) -> Plugin:
    """Import one plugin.

    Parameters
    ----------
    name : str
        Its name in the entry-point group ``redrock``.
    options : object, optional
        The `options` argument of its `redrock_describe` and `redrock_setup`, such as a `lae_plugin.Settings`.

    Returns
    -------
    Plugin

    Raises
    ------
    UsageError
        If the plugin is not installed, cannot be imported, or lacks `redrock_finish`.
    """
    manager = pluggy.PluginManager(GROUP)  # one for each plugin, as each has its own options and state
    manager.add_hookspecs(hookspecs)
    try:
        loaded_count = manager.load_setuptools_entrypoints(GROUP, name)
        manager.check_pending()
    except Exception as error:
        raise UsageError(f"plugin {name} cannot be loaded: {format_error(error)}") from error
    if not loaded_count:
        raise UsageError(f"unknown plugin {name!r}; installed: {', '.join(list_installed_plugins()) or 'none'}")
    if not manager.hook.redrock_finish.get_hookimpls():
        raise UsageError(f"plugin {name} does not implement redrock_finish")
    return Plugin(name, manager.hook, options)


@dataclass(frozen=True)
class PluginResults:
    """Each plugin's result for one file, the final REDSHIFTS, and the indices of the replaced rows."""

    results: list[tuple[Plugin, Result]]
    redshifts: np.ndarray | None
    rows: np.ndarray


def run_plugins(plugins: Sequence[Plugin], batch: Batch, comm: Comm = None) -> PluginResults:
    """Run plugins that are set up, in order. Under MPI all ranks pass the same batch and get the same results."""
    results = PluginResults([], batch.redshifts, np.arange(0))
    for plugin in plugins:
        results = _run_plugin(plugin, batch, results, None, comm)
    return results


def run_plugins_on_group(plugins: Sequence[Plugin], batches: Sequence[Batch]) -> list[PluginResults | Exception]:
    """Like `run_plugins` for each batch, but each plugin scans similar batches in one call. A batch fails alone."""
    outcomes: list[PluginResults | Exception] = [PluginResults([], batch.redshifts, np.arange(0)) for batch in batches]
    for plugin in plugins:
        active = {index: results for index, results in enumerate(outcomes) if isinstance(results, PluginResults)}
        tables = _scan_together(plugin, {i: replace(batches[i], redshifts=active[i].redshifts) for i in active})
        for index, results in active.items():
            try:
                outcomes[index] = _run_plugin(plugin, batches[index], results, tables.get(index), None)
            except Exception as error:
                outcomes[index] = error
    return outcomes


def _scan_together(plugin: Plugin, batches: dict[int, Batch]) -> dict[int, np.ndarray]:
    """Return the scans of the batches that could be joined. After an error, they are to be scanned alone."""
    groups = defaultdict(list)
    tables: dict[int, np.ndarray] = {}
    for index, batch in batches.items() if len(batches) > 1 else ():
        with suppress(InputError):
            groups[describe_layout(batch)].append(index)
    for indices in (indices for indices in groups.values() if len(indices) > 1):
        ends = np.cumsum([len(batches[index]) for index in indices])
        try:
            table = plugin.hook.redrock_scan(state=plugin.state, batch=join_batches([batches[i] for i in indices]))
            if table is not None and len(table) == ends[-1]:
                tables.update(zip(indices, np.split(table, ends[:-1]), strict=True))
        except Exception:
            log.debug("plugin %s cannot scan %d files together", plugin.name, len(indices), exc_info=True)
    return tables


def _run_plugin(
    plugin: Plugin, batch: Batch, earlier: PluginResults, table: np.ndarray | None, comm: Comm
) -> PluginResults:
    """Add a plugin's result to `earlier`. `table` is its scan of the batch, or None if that is still to do."""
    batch = replace(batch, redshifts=earlier.redshifts)

    def scan_part() -> np.ndarray | None:
        part = batch if comm is None else batch.take(np.array_split(np.arange(len(batch)), comm.size)[comm.rank])
        return plugin.hook.redrock_scan(state=plugin.state, batch=part) if len(part) else None

    def finish_batch() -> Result:
        tables = [part for part in parts if part is not None]
        joined = np.concatenate(tables) if len(tables) > 1 else next(iter(tables), None)
        result = plugin.hook.redrock_finish(state=plugin.state, batch=batch, table=joined)
        if not isinstance(result, Result) or len(result.table) != len(batch):
            raise ValueError("redrock_finish must return a Result whose table has a row for each spectrum")
        if np.asarray(result.rows).dtype == bool:
            raise ValueError("Result.rows must be indices, got a boolean mask")
        return result

    try:
        local_part = run_on_all_ranks(comm, scan_part) if table is None else table
        parts = [local_part] if comm is None else comm.gather(local_part)
        result = run_on_root(comm, finish_batch)
        results = [*earlier.results, (plugin, result)]
        if (redshifts := earlier.redshifts) is None:
            return replace(earlier, results=results)
        if result.template:  # also without new fits, so that all files of a run have the same columns
            redshifts = widen_coefficients(redshifts, len(np.atleast_2d(result.template.basis)))
        rows = np.arange(len(batch))[np.asarray(result.rows, int)]
        return PluginResults(results, replace_rows(redshifts, rows, result.fits), np.union1d(earlier.rows, rows))
    except Exception as error:
        cause = format_error(error).removeprefix(f"{batch.spectra.path}: ")
        raise InputError(f"{batch.spectra.path}: in plugin {plugin.name}: {cause}") from error
