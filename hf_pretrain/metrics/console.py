"""Print progress lines and durations."""

import logging

from tqdm.auto import tqdm

from ..distributed.collectives import rank

logger = logging.getLogger(__name__)


def show(text: str) -> None:
    """On the main process: through the log if one is set up, as in a recipe, and else printed."""
    if rank() != 0:
        return
    if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info("%s", text)
    else:
        tqdm.write(text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
