"""One coadd of a production run: checking its existing outputs, and writing new ones."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from redrock_hooks.driver.discovery import InputFiles
from redrock_hooks.driver.lookups import Lookups
from redrock_hooks.driver.ownership import WRITER, check_own_redrock_file, make_overwrite_error, read_own_sidecar_header
from redrock_hooks.errors import InputError, UsageError
from redrock_hooks.hookspecs import Batch, Cards
from redrock_hooks.io.atomic import remove_partials
from redrock_hooks.io.fits import translate_read_errors
from redrock_hooks.io.paths import reject_daily_production, replace_prefix
from redrock_hooks.io.redrock import RedrockFile
from redrock_hooks.io.sidecar import format_file_version, make_provenance_cards
from redrock_hooks.manager import Plugin, PluginResults
from redrock_hooks.outputs import OutputPaths, write_outputs

FORMAT = 2  # raise it when the same inputs and settings would give other files
COPIED = "redrock", "rrmodel"
LINKED = "coadd", "emline", "qso_mgii", "qso_qn"  # desispec looks for them beside the redrock file


class Source(NamedTuple):
    """An input's path as it was found, its resolved path, and its size and modification time."""

    path: Path
    resolved: Path
    version: str


Sources = dict[str, Source]  # by the prefix of the file name


@dataclass(frozen=True)
class Job:
    """A coadd and where its outputs go. `outdir` is resolved."""

    inputs: InputFiles
    outdir: Path

    def __str__(self) -> str:
        return str(self.inputs)

    @property
    def directory(self) -> Path:
        return self.outdir / self.inputs.directory

    @property
    def key(self) -> str:
        """The job's key in the manifest."""
        return str(self.inputs.directory / replace_prefix(self.inputs.coadd, "coadd"))

    def get_output_path(self, prefix: str) -> Path:
        return self.directory / replace_prefix(self.inputs.coadd, prefix)

    def find_sources(self, lookups: Lookups) -> Sources:
        """Return the inputs that exist. Raises `InputError` if the coadd or its redrock file is unreadable."""
        paths = {"coadd": self.inputs.coadd, "redrock": self.inputs.redrock}
        for prefix in *LINKED[1:], *(COPIED[1:] if self.inputs.redrock else []):
            paths[prefix] = lookups.find_related_file(self.inputs.coadd, prefix)
        sources = {}
        for prefix, path in paths.items():
            try:
                if path:
                    with translate_read_errors(path):
                        version = format_file_version(path.stat())
                    sources[prefix] = Source(path, lookups.resolve_entry(path), version)
            except InputError:
                if prefix in ("coadd", *COPIED):
                    raise
        return sources

    def check_outputs(self, plugins: Sequence[Plugin], lookups: Lookups, overwrite: bool) -> bool:
        """Return whether the outputs are complete, made from these inputs and settings, and not to be overwritten.

        Raises `UsageError` if an output would replace a file that no run wrote.
        """
        reject_daily_production(self.directory, lookups.resolve)
        names = lookups.list_names(self.directory)
        sidecars = [self.get_output_path(plugin.name) for plugin in plugins]
        copies, links = self._list_outputs(COPIED, names), self._list_outputs(LINKED, names)
        if not copies and not links and names.isdisjoint(path.name for path in sidecars):
            return False
        sources = self.find_sources(lookups)
        for path in copies:
            if lookups.resolve_entry(path) in [source.resolved for source in sources.values()]:
                raise UsageError(f"the output would overwrite the input {path}: choose another directory")
        headers = [read_own_sidecar_header(path) if path.name in names else None for path in sidecars]
        for path in copies:
            check_own_redrock_file(path, headers[0])
        stale_links = self._find_stale_links(links, sources, lookups)
        for path in stale_links:
            if headers[0] is None and path.exists():
                raise make_overwrite_error(path)

        has_links = all(sources[prefix].path.name in names for prefix in LINKED if prefix in sources)
        if overwrite or not has_links or stale_links or not all(headers):
            return False
        with suppress(OSError):
            templates = [self.outdir / name for name in str(headers[0] and headers[0].get("TEMPLATE", "")).split()]
            stamp = _compute_stamp(sources, plugins, templates, {path.name: _compute_checksum(path) for path in copies})
            return all(header and header.get("STAMP") == stamp for header in headers)
        return False

    def write(
        self,
        sources: Sources,
        batch: Batch,
        redrock_file: RedrockFile | None,
        results: PluginResults,
        lookups: Lookups,
        start_time: float,
    ) -> Counter[str]:
        """Write the outputs, and return the spectrum count and the plugins' counts. The run began at `start_time`."""
        plugins, names = [plugin for plugin, _ in results.results], lookups.list_names(self.directory)
        copies = {prefix: self.directory / sources[prefix].path.name for prefix in COPIED if prefix in sources}

        def make_cards(templates: list[Path], contents: dict[Path, bytes]) -> Cards:
            checksums = {path.name: _compute_checksum(path, content) for path, content in contents.items()}
            coadd = sources["coadd"]
            return {
                **make_provenance_cards(batch.spectra.header, [(coadd.resolved, coadd.version)], copies.get("redrock")),
                "TEMPLATE": " ".join(path.name for path in templates),
                "STAMP": _compute_stamp(sources, plugins, templates, checksums),
            }

        if not names:
            self.directory.mkdir(parents=True, exist_ok=True)
        remove_partials(self.directory, names, start_time)
        if obsolete := set(self._list_outputs(COPIED, names)) - set(copies.values()):
            for path in *(self.get_output_path(plugin.name) for plugin in plugins), *obsolete:
                path.unlink(missing_ok=True)
        paths = OutputPaths(
            self.outdir,
            [self.get_output_path(plugin.name) for plugin in plugins],
            copies.get("redrock"),
            (sources["rrmodel"].path, copies["rrmodel"]) if "rrmodel" in copies else None,
        )
        write_outputs(paths, batch.spectra, redrock_file, results, make_cards, WRITER)
        stale_links = self._find_stale_links(self._list_outputs(LINKED, names), sources, lookups)
        for path in stale_links:
            path.unlink()
        for source in (sources[prefix] for prefix in LINKED if prefix in sources):
            if (link := self.directory / source.path.name).name not in names or link in stale_links:
                link.symlink_to(source.resolved)

        counts = Counter(spectra=len(batch))
        for _, result in results.results:
            counts.update({name: int(count) for name, count in result.counts.items()})
        return counts

    def _list_outputs(self, prefixes: Sequence[str], names: Set[str]) -> list[Path]:
        """Return the files with these prefixes, gzipped or not, that are among `names` of the output directory."""
        expected = {replace_prefix(self.inputs.coadd, prefix) + end for prefix in prefixes for end in ("", ".gz")}
        if "coadd" in prefixes:
            expected.add(self.inputs.coadd.name)  # which may be a spectra file's
        return [self.directory / name for name in sorted(expected & names)]

    def _find_stale_links(self, paths: list[Path], sources: Sources, lookups: Lookups) -> list[Path]:
        """Return the symbolic links among `paths` that are dangling, or lead elsewhere than the input of their name."""
        if not paths or lookups.resolve(self.directory) == lookups.resolve(self.inputs.coadd.parent):
            return []  # these are the inputs themselves
        targets = {source.path.name: source.resolved for source in sources.values()}
        links = [path for path in paths if lookups.is_link(path) and path.readlink() != targets.get(path.name)]
        links = [path for path in links if lookups.resolve(path) != targets.get(path.name)]  # which takes more lookups
        return [path for path in links if path.name in targets or not path.exists()]


def _compute_checksum(path: Path, content: bytes | None = None) -> int:
    """Return the checksum of a copy's `content`, by default the file's. The size stands for a model, which is large."""
    if path.name.startswith("rrmodel-"):
        return path.stat().st_size if content is None else len(content)
    return zlib.crc32(path.read_bytes() if content is None else content)


def _compute_stamp(
    sources: Sources, plugins: Sequence[Plugin], templates: list[Path], checksums: dict[str, int]
) -> str:
    """Return a digest of the inputs, the settings and the outputs."""
    inputs = [(source.path.name, str(source.resolved), source.version) for source in sources.values()]
    settings = [(plugin.name, dict(plugin.header)) for plugin in plugins]
    outputs = [sorted(checksums.items()), *((str(path), path.stat().st_size) for path in templates)]
    return hashlib.sha256(ascii([FORMAT, inputs, settings, outputs]).encode()).hexdigest()[:32]
