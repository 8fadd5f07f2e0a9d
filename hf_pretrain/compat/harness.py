"""A private member of lm-eval."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lm_eval.models.huggingface import HFLM


def answer_ids(model: "HFLM", context: str, answer: str) -> list[int]:
    """The tokens that `loglikelihood` would score."""
    return model._encode_pair(context, answer)[1] if context else model.tok_encode(answer, False)
