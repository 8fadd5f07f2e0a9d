"""`hf-pretrain push`."""

import argparse
import tempfile
from pathlib import Path

from ..checkpointing.checkpoint import Checkpoint
from ..errors import InputError, explain_unfinished_run
from ..hub.card import write_card
from ..hub.repo import HubError, Repo
from ..storage import read_json


def run(args: argparse.Namespace) -> None:
    folder = Path(args.folder).absolute()
    explain_unfinished_run(args.folder)
    if not (folder / "config.json").exists() or not any(folder.glob("model*.safetensors")):
        raise InputError(
            f"{args.folder} holds no model. Name a finished run's output_dir, or one of its checkpoints. For a sharded "
            "or a LoRA checkpoint, run `hf-pretrain export` first."
        )
    repo = Repo(args.repo, None, args.hub_private_repo, args.hub_revision, args.hub_timeout)
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder / "README.md").exists():  # A checkpoint has no card, and must stay as it is.
            for path in folder.iterdir():
                if path.name not in ("loss.png", "eval_results.json"):
                    Path(scratch, path.name).symlink_to(path)
            results = read_json(folder / "eval_results.json") if (folder / "eval_results.json").exists() else None
            write_card(Checkpoint.open(folder := Path(scratch), verify=False), results=results)
        try:
            print(repo.publish(folder, None))
        except HubError as error:
            raise InputError(f"{error} Check the name, the connection, and that HF_TOKEN may write to it.") from error
