"""A model repo on the Hub, with a time limit on every call."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ..compat.launcher import signals_blocked
from ..errors import InputError, first_line
from ..remote.uploads import POLL_SECONDS
from . import uploader

BACKUP_FOLDER = "last-checkpoint"
_ATTEMPTS = 5
# An allow-list: a run's folder also holds logs and settings with local paths, and perhaps the user's own files.
_PUBLISHED = (
    "README.md loss.png eval_results.json config.json generation_config.json model*.safetensors "
    "model.safetensors.index.json adapter_*.* tokenizer.json tokenizer.model tokenizer_config.json "
    "special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt *piece*.model chat_template.jinja "
    "adapter/adapter_*.* ngrams.safetensors *processor*config.json chat_template.json tekken.json *.tiktoken "
    "additional_chat_templates/*.jinja LICEN[CS]E* NOTICE* USE_POLICY* modules.json *sentence*.json "
    "[0-9]_*/config.json [0-9]_*/model.safetensors"
)


class HubError(Exception):
    def __init__(self, message: str, refused: bool) -> None:
        super().__init__(message)
        self.refused = refused  # Trying again would not help.


def model_files(folder: Path) -> list[Path]:
    """Those of a folder's files that belong to its model. Of its Python files, the ones that loading it imports."""
    files = {path for pattern in _PUBLISHED.split() for path in folder.glob(pattern) if path.is_file()}
    for path in [path for path in files if path.name.endswith("config.json")]:
        classes = path.read_text(encoding="utf-8", errors="replace").partition('"auto_map"')[2].partition("}")[0]
        for module in (folder / f"{name}.py" for name in re.findall(r'"([\w-]+)\.\w+"', classes)):
            if module.exists():
                from transformers.dynamic_module_utils import get_relative_import_files

                files |= {module, *map(Path, get_relative_import_files(module))}
    return sorted(files)


def backup_branch(revision: str | None) -> str:
    """The branch that holds the backups of a run that publishes to `revision`.

    The Hub keeps every old version of a file until its branch is squashed, and we must not squash the user's
    branches.
    """
    return f"hf-pretrain-backups-{revision or 'main'}"


@dataclasses.dataclass
class Repo:
    """Each call tries several times, for `timeout` seconds plus one per megabyte, then raises `HubError`.

    `give_up` is polled several times a second. Once it returns True, the upload is ended and `HubError` is raised.
    """

    name: str
    token: str | None = dataclasses.field(default=None, repr=False)
    private: bool | None = None
    revision: str | None = None
    timeout: float = 600.0
    full_name: str | None = None  # With its owner, once it is known to exist. The Hub allows 300 creations a day.

    def create(self) -> str:
        """Returns the full name, with its owner."""
        return self._run(f"Creating {self.name}", {"task": "create"}, min(self.timeout, 60), attempts=2)

    def back_up(self, checkpoint: Path, path_in_repo: str, give_up: Callable[[], bool] | None = None) -> None:
        """One commit replaces the whole folder, so the Hub never holds half a checkpoint."""
        job = {"task": "back_up", "folder": str(checkpoint), "message": f"Back up {checkpoint.name}"}
        job |= {"branch": backup_branch(self.revision), "path_in_repo": path_in_repo}
        self._run(f"Uploading {checkpoint.name} to {self.name}", job, self._time_for([*checkpoint.rglob("*")]), give_up)

    def squash_backups(self, message: str, give_up: Callable[[], bool] | None = None) -> None:
        """Leave one commit on the backup branch, which frees the storage of the files that were replaced."""
        job = {"task": "squash", "branch": backup_branch(self.revision), "message": message}
        self._run(f"Removing replaced backups from {self.name}", job, min(self.timeout, 60), give_up, attempts=2)

    def publish(self, folder: Path, message: str | None, give_up: Callable[[], bool] | None = None) -> str:
        """Upload the model, the tokenizer and the card. Returns the repo's address."""
        files = model_files(folder)
        names = [path.relative_to(folder).as_posix() for path in files]
        job = {"task": "publish", "folder": str(folder), "files": names, "message": message or "Upload model"}
        return self._run(f"Publishing to {self.name}", job, self._time_for(files), give_up)

    def _time_for(self, paths: list[Path]) -> float:
        return self.timeout + sum(path.stat().st_size for path in paths) / 1e6

    def _run(
        self,
        action: str,
        job: Mapping[str, object],
        seconds: float,
        give_up: Callable[[], bool] | None = None,
        attempts: int = _ATTEMPTS,
    ) -> str:
        deadline = time.monotonic() + seconds

        def check() -> None:
            if give_up is not None and give_up():
                raise HubError(f"{action} was cancelled.", refused=False)
            if time.monotonic() >= deadline:
                raise HubError(f"{action} failed: no answer within {seconds:.0f} s.", refused=False)

        for attempt in range(attempts):
            check()
            status, answer = _run_uploader({**job, **dataclasses.asdict(self)}, check)
            if status == 0:
                self.full_name, _, address = answer.partition(" ")
                return address or self.full_name
            retry_at = time.monotonic() + 2**attempt
            if status == uploader.REFUSED or attempt + 1 == attempts or retry_at >= deadline:
                break
            while time.monotonic() < retry_at:
                check()
                time.sleep(POLL_SECONDS)
        raise HubError(f"{action} failed: {answer.rstrip('.')}.", refused=status == uploader.REFUSED)


def _run_uploader(job: Mapping[str, object], check: Callable[[], None]) -> tuple[int, str]:
    """Returns the uploader's exit status and its last line. If `check` raises, the uploader is killed."""
    with signals_blocked(uploader.STOP_SIGNALS):
        process = subprocess.Popen(
            [sys.executable, "-m", uploader.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            start_new_session=True,  # Out of reach of Ctrl-C, and of signals to the launcher's process group.
        )
    with process:
        try:
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # It died at once, and its output says why.
                os.write(process.stdin.fileno(), json.dumps(job).encode())
            while True:
                try:
                    output, errors = process.communicate(timeout=POLL_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    check()
        finally:
            process.kill()
    answer = output.strip() or errors.strip() or f"exit status {process.returncode}"
    return process.returncode, answer.splitlines()[-1]


def download_backup(address: str, folder: Path, token: str | None, only: str = "*") -> Path:
    """Fetch `hf://owner/repo[@revision][/checkpoint-N]` into `folder`."""
    from huggingface_hub import parse_hf_uri, snapshot_download
    from huggingface_hub.errors import HfUriError

    usage = "Write it as hf://owner/repo, optionally followed by @revision and /checkpoint-N."
    try:
        uri = parse_hf_uri(address)
    except HfUriError as error:
        raise InputError(f"{error} {usage}") from error
    if uri.type != "model":
        raise InputError(f"{address} is not a model repo. {usage}")
    repo_id, path = uri.id, uri.path_in_repo or BACKUP_FOLDER
    try:
        source = _find_backup(repo_id, uri.revision, path, token)
        snapshot_download(repo_id, revision=source, allow_patterns=f"{path}/{only}", local_dir=folder, token=token)
    except Exception as error:  # The client raises many kinds, by release and by transport.
        raise InputError(f"Cannot download {address}: {first_line(error)} Check the name and HF_TOKEN.") from error
    if not (folder / path).is_dir():
        raise InputError(f"{address} has no {path}/ folder. A run writes one when it saves with --push_to_hub.")
    return folder / path


def _find_backup(repo_id: str, revision: str | None, path: str, token: str | None) -> str | None:
    """The backup branch's commit if it has `path`. Else `revision` itself, which may be a tag or a commit.

    Any other failure is raised: an outage must not send a run back to an older backup.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        info = HfApi(token=token).model_info(repo_id, revision=backup_branch(revision))
    except RevisionNotFoundError:
        return revision
    return info.sha if any(file.rfilename.startswith(f"{path}/") for file in info.siblings or []) else revision
