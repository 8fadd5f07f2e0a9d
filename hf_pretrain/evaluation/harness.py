"""lm-eval's wrapper of a model, for one that is training. Importing this needs the `tasks` extra."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from unittest import mock

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from ..collators.base import Collator
from ..compat.harness import answer_ids
from ..distributed.collectives import gather, rank, vote, world_size
from ..errors import InputError
from ..modeling.facts import bare_model
from ..modeling.token_ids import ids_of, name_roles
from .evaluation import Evaluation

Response = TypeVar("Response")
_Scored = tuple[object, list[int], list[int]]  # A request's text, and the ids of its context and its continuation.
_MOST_ROWS = 64


class LiveModel(HFLM):
    """Each rank answers a share of the requests, and gets all the answers. So lm-eval sees a single process.

    Args:
        is_trial: Run only the first request of each kind, on every rank, so that all of them fail or none.
    """

    def __init__(self, evaluation: Evaluation, collator: Collator, is_trial: bool) -> None:
        self._evaluation, self._is_trial, kind = evaluation, is_trial, evaluation.device.type
        self._is_sharded = evaluation.topology.weight_shards > 1
        self._batch_tokens = evaluation.batch_size * collator.max_length
        tokenizer = copy.deepcopy(collator.tokenizer)  # It may be given a pad token.
        name_roles(tokenizer, ids_of(collator))
        with mock.patch.object(bare_model(evaluation.model), "tie_weights", bool):  # It would undo FSDP2's own ties.
            super().__init__(
                evaluation.model,
                backend="causal" if evaluation.loss_computer.causal else "seq2seq",
                tokenizer=tokenizer,
                batch_size=evaluation.batch_size,
                softmax_dtype=torch.float32,
                mixed_precision_dtype=torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
            )
        self._device = evaluation.device

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return self._shared(super().loglikelihood, requests)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        return self._shared(super().loglikelihood_rolling, requests)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        if self._is_sharded and not self._is_trial:  # Each token needs all ranks, so all write every answer.
            return super().generate_until(requests, True)
        return self._shared(super().generate_until, requests)

    def whole_answers(self, requests: list[Instance]) -> list[float]:
        """The log probability of all the tokens that hold a part of each answer. NaN where those cannot be scored.

        lm-eval cuts the ids of question and answer at the question's length, and so misses a token that joins the two.
        """
        found = list(map(self._known_score, requests))
        pending = [request for request, score in zip(requests, found, strict=True) if score is None]
        scores = iter(self._shared(self._score_whole_answers, pending) if pending else [])
        return [next(scores) if score is None else score for score in found]

    def _known_score(self, request: Instance) -> float | None:
        _, answer = self._cut_before_answer(*request.args)
        if not 0 < len(answer) <= self.max_length:
            return math.nan
        return request.resps[0][0] if request.resps and answer == answer_ids(self, *request.args) else None

    def _score_whole_answers(self, requests: list[Instance], disable_tqdm: bool) -> list[float]:
        encoded = [(request.args, *self._cut_before_answer(*request.args)) for request in requests]
        return [log_probability for log_probability, _ in self._loglikelihood_tokens(encoded)]

    def _cut_before_answer(self, context: str, answer: str) -> tuple[list[int], list[int]]:
        if not context:
            return [self.prefix_token_id], answer_ids(self, context, answer)
        question = self.tok_encode(context.rstrip())  # As in lm-eval, a space belongs to the answer.
        if self.backend != "causal":
            return question, answer_ids(self, context, answer)
        whole = self.tok_encode(context + answer)
        while whole[: len(question)] != question:
            question.pop()
        return question or [self.prefix_token_id], whole[len(question) :]

    def _shared(
        self, answer: Callable[[list[Instance], bool], list[Response]], requests: list[Instance]
    ) -> list[Response]:
        """A question's choices stay on one rank, where they can share a forward pass."""
        if self._is_trial:
            return answer(requests[:1], True) * len(requests)
        owners = [request.doc_id % world_size() for request in requests]
        own = [request for request, owner in zip(requests, owners, strict=True) if owner == rank()]
        responses = answer(own, True) if own else []
        while self._any_rank_works(is_working=False):
            if self._is_sharded:  # The others need this rank's weights.
                ids = torch.zeros(1, 1, dtype=torch.int64, device=self.device)
                super()._model_call(*[ids] * (1 if self.backend == "causal" else 3))
        by_rank: list[Iterator[Response]] = list(map(iter, gather(responses)))
        return [next(by_rank[owner]) for owner in owners]

    def _any_rank_works(self, is_working: bool) -> bool:
        self._evaluation.before_batch()
        return bool(vote(int(is_working), self.device)())

    def _loglikelihood_tokens(self, requests: Sequence[_Scored], **options: object) -> list[tuple[float, bool]]:
        longest = min(max(len(context) + len(answer) for _, context, answer in requests), self.max_length)
        with mock.patch.object(self, "batch_size_per_gpu", min(max(self._batch_tokens // longest, 1), _MOST_ROWS)):
            return super()._loglikelihood_tokens(requests, True)

    def _model_call(self, inputs: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        self._any_rank_works(is_working=True)
        return super()._model_call(inputs, **others)

    def _model_generate(self, **arguments: object) -> torch.Tensor:
        self._any_rank_works(is_working=True)
        return super()._model_generate(**arguments)

    def check(self, requests: list[Instance]) -> None:
        """Refuse the answers that lm-eval would stop at, later and with no message."""
        for context, answer in (request.args for request in requests):
            ids = answer_ids(self, context, answer)
            if not 0 < len(ids) <= self.max_length:
                raise InputError(
                    f"the answer {answer[:40]!r} has {len(ids)} tokens, and it needs 1 to {self.max_length}"
                )
