"""`prepare` as a step of a datatrove pipeline."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from ...errors import InputError
from ...remote.paths import as_path
from ...storage import PathLike
from ...text.reading.documents import Documents, TextInputs
from ...text.reading.records import NamedInput, ReadOptions
from ...text.tokenization.tokenizers import load_tokenizer
from .preparation import Preparation


class _HasText(Protocol):
    text: str


class PrepareStep:
    """Each task of a datatrove executor prepares one part of a corpus. The parts open as one once all are there.

        from datatrove.executor import LocalPipelineExecutor

        step = PrepareStep("parts/", "google-bert/bert-base-chinese", inputs="corpus.jsonl")
        LocalPipelineExecutor([step], tasks=2, workers=1, logging_dir="logs/").run()

    Running the executor again redoes only the tasks that failed.

    Args:
        output_dir: The corpus's folder, or its URL.
        tokenizer: A Hub id, or a folder that every machine has.
        inputs: As for `prepare`. The tasks share them out. By default each takes the documents of the step before.
        num_workers: The processes of each task.
        overwrite: Replace parts that were made from something else.
        options: How to read the `inputs`, as for `prepare`: `text_column`, `encoding`, `skip_broken` and so on.
    """

    def __init__(
        self,
        output_dir: PathLike,
        tokenizer: PathLike,
        inputs: TextInputs | None = None,
        *,
        num_workers: int = 1,
        overwrite: bool = False,
        **options: Any,
    ) -> None:
        self._output, self._tokenizer, self._inputs = output_dir, str(tokenizer), inputs
        self._workers, self._overwrite, self._options = num_workers, overwrite, ReadOptions(**options)

    def __repr__(self) -> str:
        return "hf_pretrain.PrepareStep"

    def __call__(self, data: Iterable[_HasText] | None, rank: int = 0, world_size: int = 1) -> None:
        if (data is None) == (self._inputs is None):
            raise InputError("PrepareStep needs either inputs= or a reader before it in the pipeline, and not both.")
        documents = Documents(self._inputs if self._inputs is not None else [_Texts(data or ())], self._options)
        tokenizer = load_tokenizer(self._tokenizer)
        preparation = Preparation(documents, tokenizer, (rank, world_size), is_divided=self._inputs is None)
        preparation.write(as_path(self._output, pinned=False), self._workers, self._overwrite, verify=True)


class _Texts(NamedInput, Iterator[str]):
    def __init__(self, documents: Iterable[_HasText]) -> None:
        self._documents = iter(documents)

    def __next__(self) -> str:
        return next(self._documents).text

    def __str__(self) -> str:
        return "a datatrove pipeline"
