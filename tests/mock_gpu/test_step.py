"""A default step at its real size: what it launches, its roofline, and its memory beside the plan's."""

import functools

import pytest

from benchmarks import lora
from benchmarks.bench import in_new_process
from benchmarks.roofline import estimate
from benchmarks.workloads import COMMON, WORKLOADS

from ..parts import distinct_documents, write_jsonl

pytestmark = pytest.mark.mock_gpu

CHECKPOINTED = "--global_batch_size 8 --per_device_train_batch_size 1 --activation_checkpointing"


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """Documents of about 600 tokens."""
    text = write_jsonl(tmp_path_factory.mktemp("text") / "text.jsonl", distinct_documents(1500, sentences=32))

    @functools.cache
    def get(name, setup="DDP"):
        workload = WORKLOADS[name]
        workload = workload._replace(rows=min(workload.rows, {"1b": 16, "3b": 2}.get(name, 32)))
        return in_new_process(estimate, workload, "ours", setup, text, 1, start="forkserver")

    return get


@pytest.mark.parametrize(
    ("name", "mfu", "launches"), [("125m", 0.42, 1800), ("1b", 0.5, 9000), ("BART base", 0.33, 2400)]
)
def test_it_is_fast_with_no_flag(name, mfu, launches, step):
    found = step(name)
    assert found.mfu(found.steps.own_flops) > mfu and found.launches < launches and not found.dense_masks
    assert 0.6 < found.steps.planned_mfu / found.mfu(found.steps.mean_flops) < 1


def test_isolating_documents_costs_nothing(step):
    assert step("125m, isolated").seconds <= step("125m").seconds and not step("125m, isolated").dense_masks


CELLS = [(name, setup) for name in ("125m", "1b", "3b", "BART base") for setup in ("DDP", "FSDP2")]


@pytest.mark.parametrize(("name", "setup"), [*CELLS, ("125m", "T4"), ("1b, long", "CP")])
def test_the_plan_covers_the_reserved_memory_closely(name, setup, step):
    found = step(name, setup)
    assert 1 <= found.steps.planned_bytes / found.reserved_bytes <= 1.25
    assert any("attention" in operator for operator in found.by_operator)  # The math kernel has no such operator.


def test_rows_of_32768_tokens_fit_with_the_advised_config(step):
    advice = lora.advised(f"{COMMON} {WORKLOADS['1b, long'].flags} --global_batch_size 16", "8xH100")
    assert advice == "--global_batch_size 16 --per_device_train_batch_size 1"  # It needs no other launch config.
    found = step("1b, long")
    assert found.reserved_bytes <= found.steps.planned_bytes <= min(1.25 * found.reserved_bytes, 80e9)


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "most"), [("LoRA", 22e9), ("QLoRA", 8e9)])
def test_a_7b_model_fits_a_24_gb_card_with_the_advised_settings(setup, most):
    found = lora.measure(lora.SETUPS[setup], None if setup == "LoRA" else CHECKPOINTED)
    assert found.flags == CHECKPOINTED and found.reserved_bytes < most
    assert 1 <= found.planned_bytes / found.reserved_bytes <= 1.25
