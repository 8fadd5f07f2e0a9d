"""What takes a compiler: the fused loss, which Inductor also builds for a CPU, and a compiled model."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from hf_pretrain.loss import cross_entropy as loss
from hf_pretrain.loss import fused as fused_loss
from hf_pretrain.loss.computer import LossComputer

from ..loss.test_computer import MODELS, TOKENIZER, batch_for, gradients, padded
from ..loss.test_host_waits import parts
from ..parts import make_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(fused_loss, "_failed_devices", set())
    monkeypatch.setattr(loss, "CHUNK_ELEMENTS", {"cpu": 1, "other": 1})  # Chunks of 128 rows.
    torch.compiler.reset()
    counters.clear()
    fused_loss.fused_loss.cache_clear()
    yield
    fused_loss.fused_loss.cache_clear()


@pytest.fixture
def fused_only(monkeypatch):
    monkeypatch.setattr(fused_loss, "FUSED_DEVICES", {"cpu", "cuda"})
    monkeypatch.delattr(loss, "_loss_in_place")


def on(device, kind):
    model = make_model(kind, TOKENIZER, **MODELS[kind])
    for bias in getattr(model, "final_logits_bias", None), model.get_output_embeddings().bias:
        if bias is not None:
            bias.data.normal_()
    return model.to(device), {name: value.to(device) for name, value in batch_for(model).items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["bart", "bert", "gemma2"], ids=["fixed bias", "trained bias", "soft cap"])
def test_loss_gradients_and_predictions_equal_the_models_own(kind, device, fused_only):
    model, batch = on(device, kind)
    stock, loss_computer = model(**batch), LossComputer(model)
    score = loss_computer(model, batch)
    found = score.loss / len(score.labels)
    torch.testing.assert_close(found, stock.loss, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(model, found), gradients(model, stock.loss), atol=1e-5, rtol=0)
    labels = loss.shifted(batch["labels"]) if loss_computer.causal else batch["labels"]
    assert torch.equal(score.predictions, stock.logits.argmax(-1)[labels != -100])
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_stays_close_to_fp32(dtype, device, fused_only):
    model, batch = on(device, "bert")
    stock = model(**batch).loss
    expected = gradients(model, stock)
    with torch.autocast(device, dtype):
        score = LossComputer(model)(model, batch)
    torch.testing.assert_close(score.loss / len(score.labels), stock, atol=1e-2, rtol=0)
    found = gradients(model, score.loss / len(score.labels) * 1024)
    torch.testing.assert_close({name: grad / 1024 for name, grad in found.items()}, expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_any_number_of_labels_takes_one_compilation_and_an_evaluation_none(device, monkeypatch):
    model, batch = on(device, "bert")
    monkeypatch.setattr(fused_loss, "FUSED_DEVICES", {device})
    loss_computer, places = LossComputer(model), torch.arange(360, device=device).view(30, 12)
    for training in (True, False):
        for count in (0, 1, 2, 7, 128, 129, 300, 360):
            batch["labels"] = batch["input_ids"].masked_fill(places >= count, -100)
            with torch.set_grad_enabled(training):
                expected = model(**batch).loss.nan_to_num() * count
                torch.testing.assert_close(loss_computer(model, batch).loss, expected, atol=0, rtol=1e-5)
    assert counters["stats"]["unique_graphs"] == 1


def test_without_a_compiler_the_unfused_loss_runs_after_one_warning(monkeypatch, caplog):
    model, batch = on("cpu", "bert")
    expected = LossComputer(model)(model, batch).loss
    fused_loss.fused_loss.cache_clear()
    monkeypatch.setattr(fused_loss, "FUSED_DEVICES", {"cpu"})
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        for training in (True, True, False):
            with torch.set_grad_enabled(training):
                assert torch.equal(LossComputer(model)(model, batch).loss, expected)
    (message,) = [record.getMessage() for record in caplog.records if record.name == fused_loss.__name__]
    assert "unfused" in message and "\n" not in message


@pytest.mark.parametrize("kind", ["bert", "llama", "llama isolated", "pinyin"])
def test_a_compiled_model_settles_after_two_shapes(kind):
    model, collator, rows = parts(kind)
    model.eval()
    loss_computer, backend = LossComputer(model), CompileCounter()
    compiled, counts = torch.compile(model, backend=backend), []
    by_length = sorted((rows[n] for n in range(16)), key=lambda row: len(row.get("text") or row["input_ids"]))
    with loss_computer.attached():
        for indices in [0, 3], [1, 8, 15], [2, 5, 7, 9], [9, 9], [4, 12, 13]:  # One of them needs no padding.
            batch = collator([by_length[n] for n in indices])
            torch.testing.assert_close(loss_computer(compiled, batch).loss, loss_computer(model, batch).loss)
            counts.append(backend.frame_count)
    assert 0 < counts[1] == counts[-1]


def test_a_compiled_causal_model_gets_the_causal_kernel_without_a_mask():
    model, batch = on("cpu", "llama")
    calls = []

    def backend(graph, inputs):
        calls.extend(node.kwargs for node in graph.graph.nodes if "scaled_dot_product" in str(node.target))
        return graph

    LossComputer(model)(torch.compile(model, backend=backend), padded(batch))
    assert [(call["attn_mask"], call["is_causal"]) for call in calls] == [(None, True)]
