"""A run's repo on the Hub. A failed upload never stops training."""

import logging
from collections.abc import Callable
from pathlib import Path

from ..distributed.collectives import on_main
from ..errors import InputError
from .repo import HubError, Repo

logger = logging.getLogger(__name__)


def create_repo(repo: Repo) -> str:
    """Returns its full name on every rank. A refusal raises an error. An outage does not: each upload retries."""

    def create() -> str:
        try:
            return repo.create()
        except HubError as error:
            if error.refused:
                raise InputError(f"{error} Check --hub_model_id, and that HF_TOKEN may write to it.") from error
            logger.warning("%s Training goes on, and each upload will try again.", error)
            return repo.name

    return on_main(create)


def publish(repo: Repo, folder: Path, message: str | None, give_up: Callable[[], bool]) -> str | None:
    """Upload the final model. Returns its address, or None after a failure, which is logged."""
    try:
        address = repo.publish(folder, message, give_up)
    except HubError as error:
        logger.error("%s The model is safe in %s: publish it later with `hf-pretrain push`.", error, folder)
        return None
    logger.info("Published %s", address)
    return address
