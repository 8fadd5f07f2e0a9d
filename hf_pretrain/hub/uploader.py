"""One attempt at one upload, in a separate process, because a stalled thread cannot be killed.

`Repo` sends the job as JSON on standard input, so that no token shows in the process list.
"""

import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.workers import exit_with_parent
from ..errors import first_line
from ..interfaces import Json

if TYPE_CHECKING:
    from huggingface_hub import HfApi

REFUSED = 3
# SLURM sends these to every process of a job, just when the backup matters most.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def run(job: Json) -> str:
    """Returns the repo's full name, and after publishing its address too."""
    from huggingface_hub import HfApi

    api = HfApi(token=job["token"])
    repo_id = job["full_name"] or _create(api, job)
    if job["task"] == "back_up":
        _back_up(api, repo_id, job)
    elif job["task"] == "squash":
        api.super_squash_history(repo_id, branch=job["branch"], commit_message=job["message"])
    elif job["task"] == "publish":
        _publish(api, repo_id, job)
        return f"{repo_id} {api.endpoint}/{repo_id}"
    return repo_id


def _create(api: "HfApi", job: Json) -> str:
    from huggingface_hub.errors import HfHubHTTPError

    url = api.create_repo(job["name"], private=job["private"], exist_ok=True)
    try:  # create_repo ignores a permission error if the repo can be read.
        api.auth_check(url.repo_id, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):  # A mirror may not have this route at all.
            raise
    if job["revision"]:
        api.create_branch(url.repo_id, branch=job["revision"], exist_ok=True)
    return url.repo_id


def _back_up(api: "HfApi", repo_id: str, job: Json) -> None:
    """`upload_folder` would split a folder of many files over several commits."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete
    from huggingface_hub.errors import RevisionNotFoundError

    folder, prefix, branch = Path(job["folder"]), f"{job['path_in_repo']}/", job["branch"]
    files = {prefix + path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    if not files:  # The commit would only delete the last good backup.
        raise FileNotFoundError(f"{folder.name} is missing or empty")
    try:
        head = api.model_info(repo_id, revision=branch).sha
    except RevisionNotFoundError:
        # From the first commit: a branch from the newest would keep the user's files in storage after they are deleted.
        first = api.list_repo_commits(repo_id, revision=job["revision"])[-1]
        api.create_branch(repo_id, branch=branch, revision=first.commit_id, exist_ok=True)
        head = api.model_info(repo_id, revision=branch).sha
    stale = [name for name in api.list_repo_files(repo_id, revision=head) if name.startswith(prefix)]
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name) for name in stale if name not in files),
        *(CommitOperationAdd(name, path) for name, path in sorted(files.items())),
    ]
    # If another run commits meanwhile, `parent_commit` fails this attempt, so two backups are never mixed.
    api.create_commit(repo_id, operations, commit_message=job["message"], revision=branch, parent_commit=head)


def _publish(api: "HfApi", repo_id: str, job: Json) -> None:
    from huggingface_hub import CommitOperationAdd

    contents: dict[str, Path | bytes] = {name: Path(job["folder"], name) for name in job["files"]}
    if "README.md" in contents:
        card = Path(job["folder"], "README.md").read_text(encoding="utf-8")
        contents["README.md"] = re.sub(r'(?m)^model_id = "\.".*$', f'model_id = "{repo_id}"', card).encode()
    operations = [CommitOperationAdd(name, content) for name, content in contents.items()]
    api.create_commit(repo_id, operations, commit_message=job["message"], revision=job["revision"])


def main() -> int:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent(os.getppid())
    try:
        print(run(json.load(sys.stdin)))
    except Exception as error:  # Whatever it is, the parent reports it and training continues.
        status = getattr(getattr(error, "response", None), "status_code", None)
        print(f"HTTP {status}: " * bool(status) + first_line(error), flush=True)
        permanent = isinstance(error, FileNotFoundError) or type(error).__name__ == "HFValidationError"
        return REFUSED if permanent or status in (400, 401, 403, 404, 422) else 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    os._exit(status)  # The client's own threads may still be waiting on a dead connection.
