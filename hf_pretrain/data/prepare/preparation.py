"""Tokenize text into a corpus on disk."""

import contextlib
import itertools
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
from tqdm.auto import tqdm

from ...errors import InputError
from ...interfaces import Json
from ...remote.paths import AnyPath, RemotePath, as_path
from ...remote.transfers import delete, upload
from ...storage import (
    DIGEST,
    PathLike,
    cache_folder,
    check_local,
    digest,
    draft_of,
    explain_write_errors,
    is_visible,
    locked,
    read_json,
    remove,
    sync,
    write_json,
)
from ...text.reading.documents import Documents, TextInputs
from ...text.reading.records import DocumentUnit, FileFormat, Quoting, ReadOptions
from ...text.segmentation.sentences import SENTENCE_ENDS
from ...text.tokenization.tokenizers import TOKENIZER_FILES, load_tokenizer
from ..corpus.integrity import is_intact
from ..corpus.manifest import FORMAT_VERSION, MANIFEST, WORK_FOLDER, part_name, read_manifest
from ..corpus.token_corpus import TokenCorpus
from ..formats.arrays import unmap
from ..report.survey import Quotes
from ..report.wording import warn_of
from ..workers import available_cores, ordered_chain
from .batches import BatchEncoder, DocumentBatch, Encoded, Position, Reading, Unread
from .shards import ShardWriter, WrittenShards
from .state import PrepareState

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

Folder = TypeVar("Folder", bound=AnyPath)
_SHARD_FILE = re.compile(r"shard-\d{5,}\.(bin|idx|boundaries)")
_LISTED_CHARACTERS = 5000
_UNKNOWN_SHARE_TO_WARN = 0.005


def prepare(
    inputs: TextInputs,
    output_dir: PathLike,
    tokenizer: "PreTrainedTokenizerBase | PathLike",
    text_column: str | Sequence[str] = "text",
    *,
    encoding: str | None = None,
    document_unit: DocumentUnit = "auto",
    delimiter: str | None = None,
    quoting: Quoting = "auto",
    skip_broken: bool = False,
    max_documents: int | None = None,
    num_workers: int | None = None,
    overwrite: bool = False,
    deduplicate: bool = False,
    document_separator: str | Sequence[str] | None = None,
    file_format: FileFormat = "auto",
) -> TokenCorpus:
    """Tokenize text, find its words and sentences, and store it for memory-mapped reading.

        corpus = prepare("corpus.jsonl", "my-corpus/", tokenizer)

    The same call again reuses the corpus, or finishes one that was interrupted.

    Args:
        inputs: A file, a folder, a glob, the URL of one, a `datasets` dataset (streamed or not), or a list of these.
        output_dir: The corpus's folder, or its URL.
        tokenizer: A tokenizer, or its name.
        text_column: The field that holds the text or the token ids. "a.b" is a nested one, and several are joined.
        encoding: By default detected for each file.
        document_unit: What makes one document in a `.txt` file: a line, a block between blank lines, or the file.
            By default the start of each file decides.
        delimiter: The delimiter of CSV files. By default detected from the header.
        quoting: Whether quotes in CSV files enclose cells ("excel") or are plain text ("none").
        skip_broken: Count and leave out records that cannot be read, instead of stopping at the first.
        max_documents: Read at most this many documents.
        num_workers: The number of processes. By default one per core. The result does not depend on it.
        overwrite: Replace a corpus in `output_dir` that was made from something else.
        deduplicate: Keep only the first of documents that have exactly the same text.
        document_separator: One or more marks in the text, such as "</s>", at which to split it into documents.
        file_format: Read every file in this format, whatever its name and its first lines suggest.
    """
    common = text_column, encoding, document_unit, delimiter, quoting, skip_broken, max_documents
    options = ReadOptions(*common, document_separator, file_format)
    tokenizer = load_tokenizer(str(tokenizer)) if isinstance(tokenizer, str | os.PathLike) else tokenizer
    preparation = Preparation(Documents(inputs, options), tokenizer, deduplicate=deduplicate)
    preparation.write(as_path(output_dir, pinned=False), num_workers, overwrite, verify=True)
    return TokenCorpus(output_dir)


class Preparation:
    """The job of making a corpus from `documents`, or part i of n of it.

    `is_divided` says that the `documents` are only that part's.
    """

    def __init__(
        self,
        documents: Documents,
        tokenizer: "PreTrainedTokenizerBase",
        part: tuple[int, int] | None = None,
        deduplicate: bool = False,
        is_divided: bool = False,
    ) -> None:
        self.documents, self.tokenizer, self.part, self.deduplicate = documents, tokenizer, part, deduplicate
        self.encode = BatchEncoder(tokenizer)
        self.vocabulary = self.encode.vocabulary
        documents.end_documents_at(tokenizer.eos_token or tokenizer.sep_token)
        self.reading = Reading(documents, part if part and not is_divided else (0, 1))
        self._settings = ["deduplicate"] if deduplicate else []
        self.signature = digest(documents.signature(), self.vocabulary.fingerprint(), *self._settings)

    def write(
        self, output_dir: AnyPath, num_workers: int | None = None, overwrite: bool = False, verify: bool = False
    ) -> Json:
        """Make the corpus unless it is there and whole, and return its manifest. `verify` also checks its content."""
        if isinstance(output_dir, Path):
            check_local(output_dir, "The corpus's folder", "Or give the URL as a string, such as s3://bucket/corpus.")
            manifest = self._write_here(output_dir, num_workers or available_cores(), overwrite, verify)
        else:
            manifest = self._upload(output_dir, num_workers or available_cores(), overwrite)
        self.documents.warn_about_guesses(self.documents.files[:3])  # A corpus that was there has not been read.
        warn_about_lost_text(manifest)
        if "report" in manifest:
            warn_of(self.documents, manifest["report"], self._folder_in(output_dir))
        return manifest

    def is_in(self, output_dir: AnyPath) -> bool:
        """Whether this job has been done there."""
        path = (folder := self._folder_in(output_dir)) / MANIFEST
        exists = is_visible(path) if isinstance(path, Path) else path.exists()
        return exists and read_manifest(folder).get("signature") == self.signature

    def _folder_in(self, output_dir: Folder) -> Folder:
        return output_dir if self.part is None else cast(Folder, output_dir / part_name(*self.part))

    def _write_here(self, output_dir: Path, workers: int, overwrite: bool, verify: bool) -> Json:
        folder = self._folder_in(output_dir)
        if not (self.is_in(output_dir) and is_intact(folder, verify)):
            with explain_write_errors(folder, "The finished shards are kept."):
                folder.mkdir(parents=True, exist_ok=True)
                with locked(folder / ".lock"):
                    if not (self.is_in(output_dir) and is_intact(folder, verify)):
                        is_damaged = self.is_in(output_dir)
                        self._check_folder(output_dir, folder, overwrite or is_damaged)
                        if is_damaged:
                            logger.warning("The corpus in %s is damaged. Preparing it again.", folder)
                            remove(folder / WORK_FOLDER)
                        self._build(folder, workers)
        discarded = draft_of(folder / WORK_FOLDER)
        if (folder / WORK_FOLDER).exists() or discarded.exists():  # Also after a kill at the very end.
            with contextlib.suppress(OSError), locked(folder / ".lock"):
                remove(discarded)  # Renamed first, so that a kill leaves no saved state whose files are gone.
                if _has_work(folder):  # Only under the lock: another rank may be clearing it.
                    remove((folder / WORK_FOLDER).rename(discarded))
        return read_manifest(folder)

    def _upload(self, output_dir: RemotePath, workers: int, overwrite: bool) -> Json:
        """The corpus is made in the cache. Its manifest goes up last, so a half-made one never opens."""
        folder = self._folder_in(output_dir)
        if self.is_in(output_dir) and is_intact(folder, check_content=False):
            return read_manifest(folder)
        self._check_folder(output_dir, folder, overwrite or self.is_in(output_dir))
        staging, marker = cache_folder() / "uploads" / digest(str(folder)), folder / WORK_FOLDER
        before = [*_shard_files(folder), *_tokenizer_files(folder)]
        with tempfile.NamedTemporaryFile() as empty:
            upload(Path(empty.name), marker)  # It says that the shards are ours, and shows now if we cannot write.
        manifest, made = self._write_here(staging, workers, overwrite=True, verify=True), self._folder_in(staging)
        for path in [folder / MANIFEST] * (folder / MANIFEST).exists() + before:
            delete(path)
        for file in [*made.glob("shard-*"), *filter(Path.is_file, made.glob("tokenizer/**/*")), made / MANIFEST]:
            upload(file, folder / file.relative_to(made).as_posix())
        delete(marker)
        unmap(staging)
        remove(staging)
        return manifest

    def _check_folder(self, output_dir: AnyPath, folder: AnyPath, overwrite: bool) -> None:
        if (
            (output_dir / MANIFEST).exists()
            if self.part
            else any(one.is_dir() for one in output_dir.glob("part-*-of-*"))
        ):
            raise InputError(
                f"{output_dir} holds a corpus made {'without' if self.part else 'with'} --shard. Choose another folder."
            )
        if clash := _users_file(folder):
            raise InputError(f"{clash} would be overwritten by the corpus. Move it, or choose another folder.")
        if (folder / MANIFEST).exists() and not overwrite:
            raise InputError(
                f"{folder} holds a corpus made from other files, settings or tokenizer. Choose another folder, or pass "
                "--overwrite (overwrite=True) to replace it."
            )

    def _build(self, folder: Path, workers: int) -> None:
        work = folder / WORK_FOLDER / self.signature
        for stale in set(work.parent.glob("*")) - {work}:
            remove(stale)
        work.mkdir(parents=True, exist_ok=True)
        if not (work / MANIFEST).exists():
            write_json(work / MANIFEST, self._finish(work, self._tokenize(work, workers)))
        manifest = read_json(work / MANIFEST)
        if not manifest["tokens"] and self.part is None:
            remove(work.parent)
            raise InputError(f"Found no text in {self.documents}: it is empty. Check the files and --text_column.")
        self._publish(work / "distinct" if self.deduplicate else work, folder, manifest)

    def _tokenize(self, work: Path, workers: int) -> PrepareState:
        state = PrepareState(work, self.encode.dtype)
        tasks = self.reading.tasks(state.position, workers)
        head = list(itertools.islice(tasks, 3))
        sample = head[0].documents if head and isinstance(head[0], DocumentBatch) else []
        if state.rows_are_packed is None:
            state.rows_are_packed = self.encode.look_packed(sample)
        self.encode.rows_are_packed = state.rows_are_packed
        if len(head) == 3:  # A single batch is done before tokie or the workers have even started.
            self.encode.try_tokie(sample)
        results = ordered_chain(self._run, itertools.chain(head, tasks), workers if len(head) == 3 else 1, work)
        with tqdm(desc="Preparing", unit=" tokens", unit_scale=True) as bar:
            for position, batch in results:
                state.add(position, batch)
                bar.update(len(batch.documents.tokens))
        state.writer.close_shard()
        state.save()
        return state

    def _run(self, task: DocumentBatch | Unread) -> Iterator[tuple[Position, Encoded]]:
        for batch in self.reading.batches(task):
            yield batch.after, self.encode(batch.documents, batch.skipped)

    def _finish(self, work: Path, state: PrepareState) -> Json:
        """Make the report, drop the duplicates if asked to, and return the manifest."""
        shards, counts, copies = state.writer.shards, state.counts, state.survey.find_copies()
        written = WrittenShards(work, shards)
        report = state.survey.report(copies, Quotes(written.tokens, written.document_start, self.tokenizer))
        if self.deduplicate:
            remove(work / "distinct")
            (work / "distinct").mkdir()
            writer = ShardWriter(work / "distinct", self.encode.dtype)
            counts["unknown_tokens"] = written.copy_without(copies.is_copy, writer, self.vocabulary.unknown)
            shards, report = writer.shards, report | {"deduplicated": True}
        fingerprint = self.vocabulary.fingerprint()
        name = self.tokenizer.name_or_path
        return {
            "format_version": FORMAT_VERSION,
            "signature": self.signature,
            "job": self._job(fingerprint),
            "tokenizer": {
                "name": (Path(name).name if os.path.exists(name) else name) or "unnamed",
                "size": len(self.vocabulary),
                "fingerprint": fingerprint,
            },
            "dtype": np.dtype(self.encode.dtype).name,
            "separator": self.vocabulary.separator,
            "sentence_ends": SENTENCE_ENDS,
            "sources": self.documents.names,
            **{name: sum(shard[name] for shard in shards) for name in ("documents", "tokens")},
            "unknown_tokens": counts["unknown_tokens"],
            "skipped": {"empty": counts["empty"], "broken": counts["broken"]},
            "shards": shards,
            "unknown_characters": dict(state.characters.most_common(_LISTED_CHARACTERS)),
            "report": report,
        }

    def _job(self, fingerprint: str) -> str:
        """A hash that all parts of one corpus share. It is stored, so it must never change."""
        options = ", ".join(f"{name}={value!r}" for name, value in self.documents.options_key().items())
        shared = [] if self.reading.by_files else ["by chunks"]
        return digest(self.documents.names, f"ReadOptions({options})", fingerprint, *self._settings, *shared)

    def _publish(self, work: Path, folder: Path, manifest: Json) -> None:
        """The corpus cannot be opened until the manifest is written, so a killed job can always resume."""
        (folder / MANIFEST).unlink(missing_ok=True)
        unmap(folder)
        names = {shard["name"] for shard in manifest["shards"]}
        for path in sorted(work.glob("shard-*")):
            if path.stem in names and path.suffix != ".lengths":
                path.replace(folder / path.name)
        for path in [*_shard_files(folder), *_tokenizer_files(folder)]:
            if path.stem not in names:
                path.unlink()
        for saved in self.tokenizer.save_pretrained(folder / "tokenizer"):
            if os.path.exists(saved):
                sync(Path(saved))
        write_json(folder / MANIFEST, manifest)


def _shard_files(folder: Folder) -> list[Folder]:
    return [cast(Folder, path) for path in folder.glob("shard-*") if _SHARD_FILE.fullmatch(path.name)]


def _tokenizer_files(folder: Folder) -> list[Folder]:
    return [cast(Folder, path) for pattern in TOKENIZER_FILES for path in (folder / "tokenizer").glob(pattern)]


def _has_work(folder: AnyPath) -> bool:
    """Whether a job has begun there and not cleaned up. At a URL, its mark is an empty file."""
    work = folder / WORK_FOLDER
    if work.is_dir():
        return all(re.fullmatch(DIGEST, job.name) for job in work.iterdir())
    return isinstance(work, RemotePath) and work.exists() and not work.stat().st_size


def _users_file(folder: AnyPath) -> AnyPath | None:
    """One that has a name of the corpus's, and that no job has written. Not even --overwrite replaces it."""
    tokenizer, work = folder / "tokenizer", folder / WORK_FOLDER
    if tokenizer.is_file() or (isinstance(tokenizer, Path) and tokenizer.is_symlink()):
        return tokenizer
    if work.exists() and not _has_work(folder):
        return work
    if not (folder / MANIFEST).exists():
        return None if work.exists() else next(iter([*_shard_files(folder), *_tokenizer_files(folder)]), None)
    manifest = read_manifest(folder)
    if not manifest.keys() >= {"signature", "shards"}:
        return folder / MANIFEST
    listed = {shard["name"] for shard in manifest["shards"]}
    return next((path for path in _shard_files(folder) if path.name.partition(".")[0] not in listed), None)


def warn_about_lost_text(manifest: Json) -> None:
    skipped = manifest["skipped"]
    if any(skipped.values()):
        level = logging.WARNING if skipped["broken"] else logging.INFO
        logger.log(level, "Skipped %d broken and %d empty record(s).", skipped["broken"], skipped["empty"])
    share = manifest["unknown_tokens"] / max(manifest["tokens"], 1)
    if share >= _UNKNOWN_SHARE_TO_WARN:
        commonest = itertools.islice(manifest["unknown_characters"].items(), 12)
        logger.warning(
            "%.1f%% of the tokens are the unknown token. The most frequent characters that the tokenizer lacks: %s. "
            "--add_unknown_characters adds them.",
            100 * share,
            "  ".join(f"{character} ({count:,})" for character, count in commonest),
        )
