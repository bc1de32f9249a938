"""A hidden file in the output directory that stores the provenance of each output.

It is an append-only log of JSON lines, in which the last entry for an output takes precedence.
A killed run therefore loses no entries, and runs on different inputs can share a directory.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cenn.batch.jobs import Report
from cenn.errors import UsageError
from cenn.files.atomic import atomic_path
from cenn.files.provenance import Provenance, compute_digest, describe_differences

JOURNAL_NAME = ".cenn-record"
FORMAT_VERSION = 1
RESTART_HINT = "pass --overwrite to restart, or specify a different output directory"
# A crash can leave a file empty or filled with zeros. No output format starts with this many.
SIGNATURE_SIZE = 16
PAGE_SUFFIX_PATTERN = re.compile(r"(-page\d+)+(?=(\.\w+)+$)")


class JournalEntry(NamedTuple):
    """The provenance of one output, stored by position. Digests avoid disclosing input paths."""

    provenance_key: str | None  # None while an existing output is being replaced.
    path_digest: str  # The digest of the input's path.
    stat_digest: str  # Covers the input's size and timestamps, which avoids rereading it.
    content_digest: str | None = None  # Identifies the input after it has been copied.
    output_size: int | None = None  # Detects later modification of the output.
    output_digest: str | None = None  # Detects damage, which leaves the size unchanged.


class Journal:
    """The journal of `directory`, as read and extended by a run with settings `provenance`."""

    def __init__(self, directory: Path, provenance: Provenance) -> None:
        self.path = directory / JOURNAL_NAME
        self.provenance, self.provenance_key = provenance, compute_digest(provenance)
        self._provenance_by_key: dict[str, Provenance] = {}
        self._entries: dict[str, JournalEntry] = {}
        self._names_by_series: dict[tuple[str, str], set[str]] = defaultdict(set)
        self.damaged_line_count = 0
        self._initial_size = self._appended_size = 0  # Both are in bytes.

    def load(self) -> None:
        """Read the journal, and count the lines that are incomplete or have invalid fields."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            self.damaged_line_count = sum(not self._load_line(line) for line in file)
        for name, entry in self._entries.items():
            self._names_by_series[_get_series(name, entry.path_digest)].add(name)

    def is_up_to_date(self, output: Path, source: Path, label: str) -> bool | None:
        """Return whether the existing `output` is current for `source`, or None if unknown.

        A stale output may be recomputed. Raise `UsageError`, which names the input by `label`, if
        `output` was produced with other settings or from another input.
        """
        entry = self._entries.get(self._get_entry_name(output))
        if _is_zeroed(output) or (entry and entry.provenance_key is None):
            return False
        if entry is None or entry.provenance_key not in self._provenance_by_key:
            return None
        self.validate_settings(output)
        is_same_path = entry.path_digest == compute_digest(str(source))
        if (is_same_path and entry.stat_digest == _compute_stat_digest(source)) or (
            entry.content_digest
            and source.is_file()
            and entry.content_digest == compute_digest(source)
        ):
            if _is_resized(output, entry):
                return None
            return entry.output_digest is None or entry.output_digest == compute_digest(output)
        if entry.content_digest and not is_same_path:
            raise UsageError(
                f"Cannot resume: {output} was computed from an input other than {label}. "
                f"Use the original inputs, {RESTART_HINT}."
            )
        return False

    def validate_settings(self, output: Path) -> None:
        """Raise `UsageError` if the journal states that other settings produced `output`."""
        entry = self._entries.get(self._get_entry_name(output))
        if entry is None or entry.provenance_key not in self._provenance_by_key:
            return
        stored = self._provenance_by_key[entry.provenance_key]
        if differences := describe_differences(stored, self.provenance):
            raise UsageError(
                f"Cannot resume: the run that wrote {output} differs in "
                f"{', '.join(differences)}. Use the original settings, {RESTART_HINT}."
            )

    def find_obsolete_outputs(self, outputs: list[Path], source: Path) -> list[Path]:
        """Return the unmodified outputs for pages of `source` that `outputs` no longer includes."""
        names, path_digest = set(map(self._get_entry_name, outputs)), compute_digest(str(source))
        series = {_get_series(name, path_digest) for name in names}
        recorded_names = {name for key in series for name in self._names_by_series.get(key, ())}
        paths = {name: self.path.parent / name for name in sorted(recorded_names - names)}
        return [
            path
            for name, path in paths.items()
            if path.exists() and not _is_resized(path, self._entries[name])
        ]

    def record_pending(self, sources_by_output: Mapping[Path, Path]) -> None:
        """Append an entry for each output in `sources_by_output`, before any job runs.

        Each newly created output then has an entry, even if the run is killed immediately after.
        """
        self._initial_size = _get_file_size(self.path) or 0
        for output, source in sources_by_output.items():
            key = None if os.path.lexists(output) else self.provenance_key
            self._entries[self._get_entry_name(output)] = JournalEntry(
                key, compute_digest(str(source)), _compute_stat_digest(source)
            )
        header = _make_header(self.provenance_key, self.provenance)
        self._append_lines([header, *self._make_entry_lines(sources_by_output)])

    def record_completion(self, outputs: list[Path], report: Report) -> None:
        """Finalize the pending entries for `outputs`, which belong to the job of `report`."""
        for output in outputs:
            name = self._get_entry_name(output)
            self._entries[name] = self._entries[name]._replace(
                provenance_key=None if report.error else self.provenance_key,
                content_digest=report.digest,
                output_size=None if report.error else _get_file_size(output),
                output_digest=report.output_digests.get(output),
            )
        self._append_lines(self._make_entry_lines(outputs))

    def compact_entries(self) -> None:
        """Remove superseded lines, unless that is expensive or another run has appended lines."""
        # Compaction is cheap if the journal is already loaded, or is small relative to this run.
        is_cheap = self._provenance_by_key or self._appended_size > self._initial_size / 4
        if not is_cheap or _get_file_size(self.path) != self._initial_size + self._appended_size:
            return
        self.load()
        used_keys = {entry.provenance_key for entry in self._entries.values()}
        headers = [
            _make_header(key, provenance)
            for key, provenance in sorted(self._provenance_by_key.items())
            if key in used_keys
        ]
        lines = [[name, *entry] for name, entry in sorted(self._entries.items())]
        with atomic_path(self.path, flush=False) as temporary_path:
            temporary_path.write_bytes(_encode_lines([*headers, *lines]))

    def _load_line(self, line: bytes) -> bool:
        """Add the header or the entry in `line`, and return whether it is valid."""
        try:
            value = json.loads(line)
        except ValueError, RecursionError:
            return line.isspace()
        match value:
            case {"version": int(version), "key": str(key), "origin": dict(provenance)}:
                is_text = all(isinstance(text, str) for text in provenance.values())
                if is_valid := is_text and version == FORMAT_VERSION:
                    self._provenance_by_key[key] = provenance
                return is_valid
            case [str(name), *fields]:
                self._entries.pop(name, None)  # An invalid entry also supersedes earlier ones.
                field_types = JournalEntry.__annotations__.values()
                with suppress(TypeError):  # The field count may be wrong.
                    if all(
                        map(isinstance, entry := JournalEntry(*fields), field_types, strict=True)
                    ):
                        self._entries[name] = entry
                return name in self._entries
        return False

    def _get_entry_name(self, output: Path) -> str:
        # This is equivalent to Path.relative_to, but faster.
        return "/".join(output.parts[len(self.path.parts) - 1 :])

    def _make_entry_lines(self, outputs: Iterable[Path]) -> list[object]:
        return [[name, *self._entries[name]] for name in map(self._get_entry_name, outputs)]

    def _append_lines(self, lines: list[object]) -> None:
        with self.path.open("ab") as file:
            self._appended_size += file.write(_encode_lines(lines))


def _make_header(key: str, provenance: Provenance) -> object:
    return {"version": FORMAT_VERSION, "key": key, "origin": provenance}


def _encode_lines(lines: Iterable[object]) -> bytes:
    """Encode `lines` as JSON, each with a leading newline that terminates any incomplete line."""
    return "".join("\n" + json.dumps(line) for line in lines).encode()


def _get_series(name: str, path_digest: str) -> tuple[str, str]:
    """Return a key that the outputs for all pages of one input share, whatever their count."""
    return PAGE_SUFFIX_PATTERN.sub("", name), path_digest


def _is_zeroed(output: Path) -> bool:
    if not output.is_file():  # A Zarr store is a directory of metadata and compressed chunks.
        return any(map(_is_zeroed, output.glob("*")))
    with output.open("rb") as file:
        return not any(file.read(SIGNATURE_SIZE))


def _is_resized(output: Path, entry: JournalEntry) -> bool:
    return entry.output_size not in (None, _get_file_size(output))


def _get_file_size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _compute_stat_digest(source: Path) -> str:
    # A Zarr store is a directory.
    paths = sorted(source.rglob("*")) if source.is_dir() else [source]
    stats = (path.stat() for path in paths if path.exists())
    fields = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return compute_digest(str(fields))
