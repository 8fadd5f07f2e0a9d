"""One attempt at one upload, as a process of its own: a stalled thread could be neither ended nor left behind.

The job comes as JSON on standard input, so that no token shows in the process list.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from ..data.workers import exit_with_parent

REFUSED = 3


def run(job: dict[str, Any]) -> str:
    from huggingface_hub import CommitOperationAdd, HfApi
    from huggingface_hub.errors import HfHubHTTPError

    api = HfApi(token=job["token"])
    url = api.create_repo(job["name"], private=job["private"], exist_ok=True)
    try:  # create_repo passes over a refusal if the repo can be read.
        api.auth_check(url.repo_id, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):  # A mirror may not have this route at all.
            raise
    if job["revision"]:
        api.create_branch(url.repo_id, branch=job["revision"], exist_ok=True)
    common = {"repo_id": url.repo_id, "revision": job["revision"], "commit_message": job.get("message")}
    if "path_in_repo" in job:
        api.upload_folder(folder_path=job["folder"], path_in_repo=job["path_in_repo"], delete_patterns="*", **common)
    elif "files" in job:
        contents: dict[str, Any] = {name: os.path.join(job["folder"], name) for name in job["files"]}
        if "README.md" in contents:
            card = Path(contents["README.md"]).read_text(encoding="utf-8")
            contents["README.md"] = re.sub(r'(?m)^model_id = "\.".*$', f'model_id = "{url.repo_id}"', card).encode()
        api.create_commit(
            operations=[CommitOperationAdd(name, content) for name, content in contents.items()], **common
        )
        return str(url)
    return url.repo_id


def main() -> int:
    exit_with_parent(os.getppid())
    try:
        print(run(json.load(sys.stdin)))
    except Exception as error:  # Whatever it is, the parent reports it and training goes on.
        status = getattr(getattr(error, "response", None), "status_code", None)
        lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        print(f"HTTP {status}: " * bool(status) + lines[0], flush=True)
        return REFUSED if status in (400, 401, 403, 404, 422) or type(error).__name__ == "HFValidationError" else 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    os._exit(status)  # The client's own threads may still be waiting on a dead connection.
