"""Muon on real gloo processes, against one process that is given the same gradients."""

import collections
import copy
import datetime
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode

from hf_pretrain.training.optim import muon

from .ranks import FORKS

# Tall, wide and square. Some have rows that do not divide, or fewer rows than there are ranks.
SHAPES = [(12, 12)] * 6 + [(24, 12), (12, 24)] * 3 + [(7, 12), (4, 12), (2, 12), (1, 12)]
STACKS = [(4, 12, 6), (3, 6, 12), (12, 12)]  # Experts.
STEPS, FEW_ELEMENTS = 3, 200
SETTINGS = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}
LAYOUTS = {2: ["ddp", "fsdp2", "columns"], 3: ["ddp", "fsdp2"], 4: ["fsdp2_with_replicas"]}


class Matrices(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weights = torch.nn.ParameterList(torch.randn(shape, generator=generator) for shape in shapes)

    def forward(self, step):
        """Every rank gets the same gradients, so their mean is what one process gets."""
        generator = torch.Generator().manual_seed(step)
        return sum((one * torch.randint(-9, 10, one.shape, generator=generator)).sum() for one in self.weights)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


def build(layout, shapes):
    model = Matrices(shapes)
    if layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif layout != "alone":
        sizes = (2, 2) if layout == "fsdp2_with_replicas" else (dist.get_world_size(),)
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicate", "shard")[-len(sizes) :])
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda _: Shard(int(layout == "columns")))
    groups = [{"params": list(model.parameters()), "muon": True}]
    return model, muon.Muon(groups, dict(SETTINGS), replicated=layout != "alone")


def whole(tensors):
    return [(one.full_tensor() if isinstance(one, DTensor) else one).detach().clone() for one in tensors]


def train(layout, shapes=SHAPES, elements=muon.ROUND_ELEMENTS, restart_at=None):
    """The weights and the momentum at the end, and what the last step did."""
    model, optimizer = build(layout, shapes)
    for step in range(STEPS):
        if step == restart_at:
            weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            model, optimizer = build(layout, shapes)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        model(step).backward()
        with (
            mock.patch.object(muon, "ROUND_ELEMENTS", elements),
            mock.patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as spy,
            Operators() as operators,
        ):
            optimizer.step()
        optimizer.zero_grad()
    states = [(one, optimizer.state[one]) for one in model.parameters()]
    return {
        "weights": whole(model.parameters()),
        "momentum": whole(state["momentum"] for _, state in states),
        "state_is_like_parameter": all(
            state.keys() == {"momentum"}
            and getattr(state["momentum"], "placements", None) == getattr(one, "placements", None)
            for one, state in states
        ),
        "orthogonalised": [tuple(matrix.shape) for call in spy.call_args_list for matrix in call.args[0]],
        "operators": operators.names,
    }


def run_rank(rank, ranks, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), ranks, rank)
    variants = {
        "plain": {},
        "resumed": {"restart_at": 2},
        "many_rounds": {"elements": FEW_ELEMENTS},
        "one_matrix": {"shapes": [(1, 12)]},
        "stacks": {"shapes": STACKS},
    }
    results = {(layout, name): train(layout, **named) for layout in LAYOUTS[ranks] for name, named in variants.items()}
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    results = {}
    for ranks in LAYOUTS:
        folder = tmp_path_factory.mktemp("muon")
        with ProcessPoolExecutor(ranks, FORKS) as pool:
            list(pool.map(run_rank, range(ranks), [ranks] * ranks, [folder] * ranks))
        results[ranks] = [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]
    return results


@pytest.fixture(params=[(ranks, layout) for ranks in LAYOUTS for layout in LAYOUTS[ranks]], ids="{0[1]}-{0[0]}".format)
def results(request, jobs):
    """A function from a variant's name to each rank's result."""
    ranks, layout = request.param
    return lambda variant: [one[layout, variant] for one in jobs[ranks]]


def test_one_process_follows_the_algorithm():
    model = Matrices(SHAPES)
    momenta = [torch.zeros(shape) for shape in SHAPES]
    for step in range(STEPS):
        gradients = torch.autograd.grad(model(step), list(model.weights))
        for weights, gradient, momentum in zip(model.weights, gradients, momenta, strict=True):
            momentum.copy_(0.9 * momentum + 0.1 * gradient)
            update = muon.orthogonalise((0.1 * gradient + 0.9 * momentum)[None])[0]
            weights.data = weights.data * (1 - 0.05 * 0.1) - 0.05 * 0.2 * max(weights.shape) ** 0.5 * update
    torch.testing.assert_close(train("alone")["weights"], whole(model.weights))


@pytest.mark.parametrize(("variant", "shapes"), [("plain", SHAPES), ("many_rounds", SHAPES), ("one_matrix", [(1, 12)])])
def test_each_matrix_is_orthogonalised_once_with_the_result_of_one_process(results, variant, shapes):
    alone, ranks = train("alone", shapes), results(variant)
    done = collections.Counter(shape for result in ranks for shape in result["orthogonalised"])
    assert done == collections.Counter(shapes)
    for result in ranks:
        assert result["state_is_like_parameter"]
        for name in ("weights", "momentum"):
            torch.testing.assert_close(result[name], alone[name], rtol=1e-6, atol=1e-6)
            torch.testing.assert_close(result[name], ranks[0][name], rtol=0, atol=0)


def test_stacks_of_experts_get_the_result_of_one_process(results):
    alone = train("alone", STACKS)
    for result in results("stacks"):
        torch.testing.assert_close(result["weights"], alone["weights"], rtol=1e-6, atol=1e-6)


def test_a_resume_is_exact(results):
    for resumed, plain in zip(results("resumed"), results("plain"), strict=True):
        torch.testing.assert_close(resumed["weights"], plain["weights"], rtol=0, atol=0)


def test_the_work_is_balanced(results):
    work = [sum(min(shape) ** 2 * max(shape) for shape in one["orthogonalised"]) for one in results("plain")]
    assert max(work) < 1.15 * sum(work) / len(work)


@pytest.mark.parametrize(
    ("ranks", "layout", "collectives"), [(3, "ddp", 1), (3, "fsdp2", 2), (4, "fsdp2_with_replicas", 3)]
)
def test_a_round_has_few_collectives_and_no_host_wait(jobs, ranks, layout, collectives):
    for results in jobs[ranks]:
        operators = results[layout, "plain"]["operators"]
        assert sum("c10d" in name for name in operators) == collectives
        assert not [name for name in operators if "_local_scalar_dense" in name or "nonzero" in name]
        assert sum("c10d" in name for name in results[layout, "many_rounds"]["operators"]) > collectives


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 64])
def test_rounds_of_a_large_model_are_bounded_and_keep_the_ranks_busy(ranks):
    shapes = [(2048, 2048)] * 96 + [(8192, 2048), (2048, 8192)] * 48
    matrices = [torch.empty(shape, device="meta") for shape in shapes]
    rounds = list(muon.plan_rounds(matrices, ranks, muon.ROUND_ELEMENTS))
    assert sorted(id(one) for owned in rounds for part in owned for one in part) == sorted(map(id, matrices))
    for owned in rounds:
        elements = sum(one.numel() for part in owned for one in part)
        assert all(owned) and (elements <= muon.ROUND_ELEMENTS or all(len(part) == 1 for part in owned))
