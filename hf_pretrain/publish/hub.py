"""A model repo on the Hub, reached within a bounded time."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import uploader

BACKUP_FOLDER = "last-checkpoint"
_ATTEMPTS = 5
# An allow-list: a run's folder also holds logs and settings with local paths, and perhaps the user's own files.
_PUBLISHED = (
    "README.md loss.png eval_results.json config.json generation_config.json model*.safetensors "
    "model.safetensors.index.json adapter_*.* tokenizer.json tokenizer.model tokenizer_config.json "
    "special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt *piece*.model chat_template.jinja"
)


class HubError(Exception):
    def __init__(self, message: str, refused: bool) -> None:
        super().__init__(message)
        self.refused = refused  # Trying again would not help.


@dataclasses.dataclass
class Repo:
    """Each call tries several times, for `timeout` seconds plus one per megabyte, then raises `HubError`."""

    name: str
    token: str | None = dataclasses.field(default=None, repr=False)
    private: bool | None = None
    revision: str | None = None
    timeout: float = 600.0

    def create(self) -> str:
        """Returns the full name, with its owner."""
        return self._run(f"Creating {self.name}", {}, min(self.timeout, 60), attempts=2)

    def back_up(self, checkpoint: Path, path_in_repo: str) -> None:
        """One commit replaces the whole folder, so the Hub never holds half a checkpoint."""
        job = {"folder": str(checkpoint), "path_in_repo": path_in_repo, "message": f"Back up {checkpoint.name}"}
        self._run(f"Uploading {checkpoint.name} to {self.name}", job, self._time_for(list(checkpoint.rglob("*"))))

    def publish(self, folder: Path, message: str | None) -> str:
        """Upload the model, the tokenizer and the card. Returns the repo's address."""
        files = sorted({path for pattern in _PUBLISHED.split() for path in folder.glob(pattern)})
        job = {"folder": str(folder), "files": [path.name for path in files], "message": message or "Upload model"}
        return self._run(f"Publishing to {self.name}", job, self._time_for(files))

    def _time_for(self, paths: list[Path]) -> float:
        return self.timeout + sum(path.stat().st_size for path in paths) / 1e6

    def _run(self, action: str, job: dict[str, Any], seconds: float, attempts: int = _ATTEMPTS) -> str:
        deadline = time.monotonic() + seconds
        for attempt in range(attempts):
            try:
                result = subprocess.run(
                    [sys.executable, "-m", uploader.__name__],
                    input=json.dumps(job | dataclasses.asdict(self)),
                    capture_output=True,
                    text=True,
                    timeout=deadline - time.monotonic(),
                    env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
                    start_new_session=True,  # A SIGTERM to the job is when the backup matters most.
                )
            except subprocess.TimeoutExpired:
                raise HubError(f"{action} failed: no answer within {seconds:.0f} s.", refused=False) from None
            answer = (
                result.stdout.strip() or result.stderr.strip() or f"exit status {result.returncode}"
            ).splitlines()[-1]
            if result.returncode == 0:
                return answer
            pause = 2**attempt
            if result.returncode == uploader.REFUSED or attempt + 1 == attempts or time.monotonic() + pause >= deadline:
                break
            time.sleep(pause)
        raise HubError(f"{action} failed: {answer.rstrip('.')}.", refused=result.returncode == uploader.REFUSED)


def download_backup(address: str, folder: Path, token: str | None, only: str = "*") -> Path:
    """Fetch `hf://owner/repo[@revision][/checkpoint-N]` into `folder`."""
    from huggingface_hub import snapshot_download

    owner, name, path = [*address.removeprefix("hf://").split("/", 2), "", ""][:3]
    name, _, revision = name.partition("@")
    path = path.strip("/") or BACKUP_FOLDER
    try:
        snapshot_download(
            f"{owner}/{name}", revision=revision or None, allow_patterns=f"{path}/{only}", local_dir=folder, token=token
        )
    except Exception as error:  # The client raises many kinds, by release and by transport.
        raise InputError(
            f"Cannot download {address}: {str(error).splitlines()[0]} Check the name and HF_TOKEN."
        ) from error
    if not (folder / path).is_dir():
        raise InputError(f"{address} has no {path}/ folder. A run writes one when it saves with --push_to_hub.")
    return folder / path
