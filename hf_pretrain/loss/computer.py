"""Run a model on a batch and compute its loss, without building the logits where that gives the same result."""

import contextlib
import logging
from collections.abc import Iterator
from unittest import mock

import torch
import torch.distributed as dist

from ..device_batch import DeviceBatch, on_host
from ..distributed.collectives import gather
from ..interfaces import Batch
from ..modeling.context_parallel import own_part, split_inputs
from ..modeling.facts import class_name, config_of, is_causal, output_head, router_coefficient, without_adapters
from ..modeling.inputs import model_inputs
from ..modeling.probing import probing
from ..modeling.tensors import reshard
from ..noise.padding import IGNORE_INDEX
from .cross_entropy import Score, Targets, score_hidden, score_logits, shifted
from .head_probe import HeadTransform, measure_head, probe_batch

logger = logging.getLogger(__name__)

# After their last linear layer these add at most `final_logits_bias` and `final_logit_softcapping`. What comes before
# it, such as T5's scaling or BERT's transform, the model still does itself. A test compares each with its own loss.
# Any other model is checked at the start of a run.
KNOWN_MODELS = frozenset(
    [f"{name}ForConditionalGeneration" for name in ("Bart", "MBart", "T5", "MT5")]
    + [f"{name}ForMaskedLM" for name in ("Bert", "Roberta", "XLMRoberta", "ModernBert")]
    + [f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "GPTNeoX", "Olmo2")]
    + ["GPT2LMHeadModel"]
)


class LossComputer:
    """`model` is the model before `accelerator.prepare`. A call takes whichever wrapper should run it.

    Attributes:
        fuses: Whether training may compile the fused loss.
        keeps_padding_mask: As for `model_inputs`.
        context_group: The ranks that all get the same batch. Each then scores its own part of every row.
    """

    def __init__(self, model: torch.nn.Module, chunked: bool = True, collator: object = None) -> None:
        self.model, self.causal = model, is_causal(model, collator)
        self.router_coefficient = router_coefficient(model)
        self._base = without_adapters(model)
        head = output_head(self._base)
        self._linear_head = head if chunked and class_name(head) == "Linear" else None
        self._head = self._linear_head if class_name(self._base) in KNOWN_MODELS else None
        self._transform = HeadTransform(cap=getattr(config_of(self._base), "final_logit_softcapping", None))
        self.fuses, self.keeps_padding_mask = True, False
        self.context_group: dist.ProcessGroup | None = None
        self._attached = False
        self._targets: Targets | None = None
        self._score: Score | None = None

    def __call__(self, wrapper: torch.nn.Module, batch: Batch) -> Score:
        labels = shifted(on_host(batch, "labels")) if self.causal else on_host(batch, "labels")
        if (group := self.context_group) is None:
            inputs = model_inputs(
                self._base, wrapper, batch, causal=self.causal, keep_padding_mask=self.keeps_padding_mask
            )
        else:
            inputs, labels = split_inputs(batch, group), own_part(labels, group, IGNORE_INDEX)
        targets = Targets.from_host(labels, batch["labels"].device)
        balances = self.router_coefficient and self.model.training
        if balances:
            inputs["output_router_logits"] = True
        if self._head is None:
            outputs = wrapper(**inputs)
            score = score_logits(outputs["logits"], targets)
        else:
            with self.attached():
                self._targets = targets
                try:
                    outputs = wrapper(**inputs)
                    assert self._score is not None
                    score = self._score._replace(loss=outputs["logits"])
                finally:
                    self._targets = self._score = None
        if not balances or not torch.is_tensor(outputs.get("aux_loss")):
            return score
        router_loss = outputs["aux_loss"].float() * len(score.labels)
        return score._replace(loss=score.loss + self.router_coefficient * router_loss, router_loss=router_loss.detach())

    def check_head(self, device: torch.device) -> None:
        """Use the chunked loss for a model that we do not know, if on a trial batch it gives the model's own loss.

        Call this once the model can run on `device`. Every rank must call it.
        """
        head, config = self._linear_head, config_of(self._base)
        if head is None or config is None or self._head is not None or getattr(self._base, "reads_labels", False):
            return
        batch = DeviceBatch.from_host(probe_batch(head.out_features), device)
        try:
            with probing(self.model, device, training=False), torch.no_grad():
                same = self._gives_own_loss(head, batch)
        except Exception as error:  # An unknown model may fail in any way. Its own head always remains.
            logger.debug("The trial of the chunked loss failed: %r", error)
            same = False
        reshard(self.model)
        if not all(gather(same)):
            self._head = None
            logger.info("The chunked loss does not match %s's own, so its logits are built.", class_name(self._base))

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Put the loss in the place of the head. Stay inside this for a whole run, or `torch.compile` starts anew.

        The loss has to be computed within the model's forward and come out as its result: that is where DDP, FSDP and
        autocast expect it. Outside a call to this object, as in `generate`, the model behaves as ever.
        """
        if self._attached or self._head is None:
            yield
            return
        with (
            mock.patch.object(self._head, "forward", self._head_forward),
            mock.patch.object(self, "_attached", True),
            self.model.register_forward_hook(self._return_loss, prepend=True),
        ):
            yield

    def _gives_own_loss(self, head: torch.nn.Linear, batch: Batch) -> bool:
        inputs = model_inputs(self._base, self.model, batch, causal=self.causal)
        if (transform := measure_head(self.model, head, inputs)) is None:
            return False
        own = self.model(**inputs, labels=batch["labels"])
        balance = self.router_coefficient * own["aux_loss"] if own.get("aux_loss") is not None else 0
        self._head, self._transform = head, transform
        score = self(self.model, batch)
        exact = own["logits"].dtype == head.weight.dtype == torch.float32 and score.loss.device.type == "cpu"
        tolerance = 1e-4 if exact and not torch.is_autocast_enabled("cpu") else 1e-2
        mean = score.loss.float() / len(score.labels)
        return bool(torch.isclose(mean, (own["loss"] - balance).float(), rtol=tolerance))

    @torch.compiler.disable
    def _head_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        head, (scale, cap) = self._head, self._transform
        assert head is not None
        if self._targets is None:
            return torch.nn.functional.linear(hidden, head.weight, head.bias)
        bias = self._base.get_buffer("final_logits_bias")[0] if hasattr(self._base, "final_logits_bias") else head.bias
        if scale != 1:
            hidden, bias = hidden * scale, bias if bias is None else bias * scale
        self._score = score_hidden(hidden, head.weight, bias, cap, self._targets, self.fuses)
        # No logits, but tied to the loss, for a head that FSDP has wrapped on its own.
        return self._score.loss.expand(0, len(head.weight))

    @torch.compiler.disable
    def _return_loss(
        self, module: torch.nn.Module, inputs: object, outputs: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        if self._score is not None:
            outputs["logits"] = self._score.loss + outputs["logits"].sum()
        return outputs
