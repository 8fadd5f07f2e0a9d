"""Count the reads that would make the host wait for a GPU. All tensors are on the CPU, so we follow their origin."""

import contextlib
import sys
import traceback
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import hf_pretrain as hp
from hf_pretrain import device_batch
from hf_pretrain.device_batch import DeviceBatch
from hf_pretrain.loss import cross_entropy as loss
from hf_pretrain.loss.computer import LossComputer

from ..parts import arguments, documents, make_model, make_tokenizer

KINDS = ["bart", "t5", "bert", "llama", "llama isolated", "pinyin"]
READS = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2", "bincount"}


class Waits(TorchDispatchMode):
    """A tensor is on the host if it is in a CPU batch, or was computed from such tensors alone."""

    def __init__(self):
        super().__init__()
        self.host, self.found, self.micro_steps = WeakIdKeyDictionary(), [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **kwargs or {})
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        is_layerdrop_draw = name == "rand" and not args[0]
        if is_layerdrop_draw or (inputs and all(x in self.host for x in inputs)):
            self.host.update({x: True for x in tree_leaves(result) if torch.is_tensor(x)})
        elif name in READS or (name.startswith(("index", "_index_put")) and self.has_mask(args[1])):
            self.note(name)
        return result

    @staticmethod
    def has_mask(indices):
        return any(torch.is_tensor(x) and x.dtype == torch.bool for x in tree_leaves(indices))

    def note(self, name):
        frames = [
            one for one in traceback.extract_stack() if one.filename != __file__ and "/torch/" not in one.filename
        ]
        self.found.append(f"{name} at {Path(frames[-1].filename).name}:{frames[-1].lineno}")

    @contextlib.contextmanager
    def micro_step(self, host_batch):
        self.host.update(dict.fromkeys(host_batch.values(), True))
        self.micro_steps += 1
        with Copies(self), self:
            yield


class Copies(TorchFunctionMode):
    """On a CPU, these copies to the host run no operator."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.numpy) and args[0] not in self.waits.host:
            self.waits.note(func.__name__)
        return func(*args, **kwargs or {})


@pytest.fixture
def waits(monkeypatch):
    waits, real = Waits(), device_batch.to_device

    def to_device(tensor, device):
        copy = tensor.clone()
        waits.host.pop(copy, None)
        return copy

    for name, module in list(sys.modules.items()):
        if name.startswith("hf_pretrain") and vars(module).get("to_device") is real:
            monkeypatch.setattr(module, "to_device", to_device)
    monkeypatch.setattr(loss, "_max", lambda logits: (logits.amax(1, True), logits.argmax(1)))  # A CPU's uses NumPy.
    return waits


def parts(kind):
    tokenizer = make_tokenizer("wordpiece")
    rows = [{"text": text} for text in documents(16)]
    if kind == "pinyin":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        model = hp.PinyinInputModel.from_tokenizer(tokenizer, **sizes)
        start, end = tokenizer.cls_token_id, tokenizer.sep_token_id
        typed = {"pinyin_ids": [1, 2], "history_slot_ids": [201], "label": 202}
        rows = [
            typed | {"input_ids": [start, *[200] * n, end, end], "token_type_ids": [0] * (n + 2) + [1]}
            for n in range(16)
        ]
        return model, hp.DataCollatorForPinyin(tokenizer), rows
    collators = {
        "bart": hp.DataCollatorForBartDenoising,
        "t5": hp.DataCollatorForSpanCorruption,
        "bert": hp.DataCollatorForWholeWordMLM,
    }
    if kind.endswith("isolated"):
        rows = [{"input_ids": [200, 201, tokenizer.sep_token_id, 202, 203] * (n % 3 + 1)} for n in range(16)]
        return make_model("llama", tokenizer), hp.DataCollatorForCausalLM(tokenizer, 128, True), rows
    return make_model(kind, tokenizer), collators.get(kind, hp.DataCollatorForCausalLM)(tokenizer, 128), rows


@pytest.mark.parametrize("kind", KINDS)
def test_a_micro_step_of_the_trainer_never_waits(kind, waits, tmp_path):
    model, collator, rows = parts(kind)
    trainer = hp.PretrainTrainer(model, arguments(tmp_path, max_steps=1, gradient_accumulation_steps=2), collator, rows)
    training_step = trainer.training_step

    def watched(model, inputs, *others):
        with waits.micro_step(inputs):
            return training_step(model, inputs, *others)

    trainer.training_step = watched
    trainer.train()
    assert (waits.micro_steps, waits.found) == (2, [])


@pytest.mark.parametrize("kind", KINDS)
def test_a_micro_step_of_the_plain_loop_never_waits(kind, waits, tmp_path):
    model, collator, rows = parts(kind)
    args = arguments(tmp_path, max_steps=1, gradient_accumulation_steps=2)
    accelerator = Accelerator(cpu=True)
    with hp.ResumableLoop(accelerator, args, model, collator, hp.SampleStream(rows)) as loop:
        for batches in loop:
            for batch in batches:
                with waits.micro_step(batch.host):
                    accelerator.backward(loop.loss(batch))
    assert (waits.micro_steps, waits.found) == (2, [])


def test_the_count_finds_the_waits_of_a_stock_model_and_of_a_plain_dict(waits):
    model, collator, rows = parts("bart")
    batch = DeviceBatch.from_host(collator(rows), torch.device("cpu"))
    with waits.micro_step(batch.host):
        model(**batch).logits[batch["labels"] != -100]
        LossComputer(model)(model, dict(batch))
    places = {line.partition(":")[0] for line in waits.found}
    assert any(place.endswith("masking_utils.py") for place in places) and "cpu at device_batch.py" in places
    assert any(place.startswith("index at") for place in places)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_itself_reports_no_wait(kind):
    model, collator, rows = parts(kind)
    loss_computer, batch = LossComputer(model.cuda()), collator([rows[n] for n in range(8)])
    try:
        for mode in ("default", "error"):  # The first pass compiles.
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                score = loss_computer(model, DeviceBatch.from_host(batch, model.device))
            score.loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert score.loss.isfinite()
