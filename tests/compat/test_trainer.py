"""These fail when transformers or Accelerate change a private member that `compat/` relies on."""

import inspect

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from transformers import Trainer

from hf_pretrain import InputError, PretrainTrainer
from hf_pretrain.compat.modules import checkpoint_activations
from hf_pretrain.compat.stock_trainer import calling_trainer, replace_dataset
from hf_pretrain.compat.trainer import PICKLED_ARGUMENTS

from ..parts import arguments, make_model, make_tokenizer


@pytest.mark.parametrize(
    ("method", "parameters", "mentions"),
    [
        ("_save_checkpoint", "model trial", "self._get_output_dir( self._push_from_checkpoint("),
        ("_load_from_checkpoint", "resume_from_checkpoint model", "self._issue_warnings_after_load("),
        ("_load_best_model", "", "self._issue_warnings_after_load( self.state.best_model_checkpoint"),
        ("_load_optimizer_and_scheduler", "checkpoint", "SCHEDULER_NAME"),
        ("_save_optimizer_and_scheduler", "output_dir", "SCHEDULER_NAME"),
        ("_build_accelerator_args", "kwargs", "kwargs_handlers find_unused_parameters"),
        ("_prepare_inputs", "inputs", ""),
        ("_get_output_dir", "trial", ""),
        ("_save", "output_dir state_dict", "TRAINING_ARGS_NAME"),
        ("_push_from_checkpoint", "checkpoint_folder", ""),
        ("save_model", "output_dir _internal_call", "self._save("),
        ("_get_num_items_in_batch", "batch_samples device", "self._loss_shifts_labels"),
    ],
)
def test_private_methods(method, parameters, mentions):
    function = getattr(Trainer, method)
    assert list(inspect.signature(function).parameters) == ["self", *parameters.split()]
    assert all(word in inspect.getsource(function) for word in mentions.split())


def test_names_inside_the_trainer():
    assert list(inspect.signature(PretrainTrainer).parameters) == [*inspect.signature(Trainer).parameters, "run"]
    assert "self._inner_training_loop" in inspect.getsource(Trainer.train)
    assert "batch_samples" in Trainer._run_epoch.__code__.co_varnames
    assert inspect.getmodule(Trainer).TRAINING_ARGS_NAME == PICKLED_ARGUMENTS
    with pytest.raises(InputError, match="only inside"):
        calling_trainer()


def test_an_isolated_loader_leaves_the_global_generator_alone():
    loader = prepare_data_loader(torch.utils.data.DataLoader(range(3)), num_processes=1, process_index=0)
    replace_dataset(loader, [loader.dataset], range(10, 13))
    before = torch.get_rng_state()
    assert list(map(int, loader)) == [10, 11, 12] and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("wanted", [False, True])
def test_activations_are_checkpointed_if_asked(wanted, tmp_path):
    model = make_model("bart", make_tokenizer("wordpiece"))
    checkpoint_activations(model, arguments(tmp_path, gradient_checkpointing=wanted))
    assert model.is_gradient_checkpointing == wanted
