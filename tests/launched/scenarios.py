"""Each of these runs on two processes, and on one to compare."""

import json
import os
import signal

import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

import hf_pretrain as hp
from hf_pretrain.checkpointing.manifest import check_files, read_manifest
from hf_pretrain.checkpointing.rotation import Retention
from hf_pretrain.checkpointing.saving import CheckpointManager
from hf_pretrain.distributed.collectives import gather, leave_job, rank, world_size
from hf_pretrain.distributed.disks import Disks
from hf_pretrain.loss.computer import LossComputer
from hf_pretrain.ownership import Stamp
from hf_pretrain.training.optim.optimizers import make_optimizer
from tests.parts import At, Gradients, arguments, documents, logged, make_model, make_tokenizer, weights

TOKENIZER = make_tokenizer("wordpiece")
COLLATORS = {
    "bart": hp.DataCollatorForBartDenoising(TOKENIZER, 128),
    "t5": hp.DataCollatorForSpanCorruption(TOKENIZER, 128),
    "bert": hp.DataCollatorForWholeWordMLM(TOKENIZER, 128),
    "gpt2": hp.DataCollatorForCausalLM(TOKENIZER, 128),
}


def settings(folder, **changes):
    return arguments(
        folder, **{"per_device_train_batch_size": 8 // world_size(), "per_device_eval_batch_size": 3} | changes
    )


def losses(folder):
    results = {}
    for kind, collator in COLLATORS.items():
        for name, make, more in (
            ("ours", hp.PretrainTrainer, {}),
            ("stock", Trainer, {"compute_loss_func": hp.token_mean_loss}),
        ):
            args, seen = (
                settings(folder, max_steps=1, train_sampling_strategy="sequential", max_grad_norm=0),
                Gradients(),
            )
            trainer = make(
                make_model(kind, TOKENIZER), args, collator, hp.SampleStream(documents(8)), callbacks=[seen], **more
            )
            trainer.train()
            results[f"{kind} {name}"] = [*logged(trainer), *seen.values.tolist()]
    return results


def stock_trainer(folder):
    """With a callback, its losses are token means. With none, its epochs go on through the stream."""
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // world_size()}
    args = settings(folder, max_steps=1, learning_rate=0.0, **sizes)
    parts = args, COLLATORS["bart"], hp.SampleStream(documents(8)), documents(12)
    trainer = Trainer(
        make_model("bart", TOKENIZER), *parts, callbacks=[hp.SmoothedMetricsCallback(), seen := Gradients()]
    )
    results = {"loss": trainer.train().training_loss, "eval_loss": trainer.evaluate()["eval_loss"]}

    args = settings(folder, num_train_epochs=2, learning_rate=0.0)
    parts = args, COLLATORS["bart"], hp.SampleStream(documents(8))
    (plain := Trainer(make_model("bart", TOKENIZER), *parts, compute_loss_func=hp.token_mean_loss)).train()
    first, second = logged(plain)
    return results | {"gradients": seen.values.tolist(), "second epoch's change": second - first}


def metrics(folder):
    args = settings(folder, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=4 // world_size())
    trainer = hp.PretrainTrainer(make_model("bart", TOKENIZER), args, COLLATORS["bart"], documents(30))
    results = trainer.evaluate(documents(7))
    trainer.train()
    keys = "loss loss_median loss_mean loss_run_mean accuracy grad_norm padding_share tokens_seen"
    return {key: logged(trainer, key) for key in keys.split()} | {
        key: [results[key]] for key in ("eval_loss", "eval_accuracy", "eval_loss_wrong_source")
    }


def elastic(folder, stop=None):
    """One leg of a run. Returns what each step's rows were after noise, and all the losses so far."""
    model = make_model("bart", TOKENIZER)
    trainer = hp.PretrainTrainer(
        model, settings(folder, max_steps=6), COLLATORS["bart"], documents(20), callbacks=[At(stop)]
    )
    seen = []

    def note(module, inputs, named):
        seen.extend([trainer.state.global_step, row[row != 0].tolist()] for row in named["input_ids"])

    model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(True)
    return {"rows": sorted(row for part in gather(seen) for row in part), "losses": logged(trainer)}


def signal_to_one_rank(folder):
    def train(where, *callbacks):
        args = settings(where, max_steps=4, dataloader_num_workers=1)
        trainer = hp.PretrainTrainer(
            make_model("bart", TOKENIZER, 0.1), args, COLLATORS["bart"], documents(20), callbacks=list(callbacks)
        )
        trainer.train(True)
        return trainer

    stopped = train(folder, At(2, lambda _: rank() == 1 and os.kill(os.getpid(), signal.SIGTERM)))
    same = torch.equal(weights(train(folder).model), weights(train(folder / "whole").model))
    return gather([stopped.stopped_by, stopped.state.global_step, same])


def sharded(folder):
    """FSDP2 by hand, since Accelerate gives DDP on a CPU: the chunked loss, Muon, and a checkpoint of shards."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    results = {}
    for kind, changes in (("bart", {}), ("llama", {"tie_word_embeddings": False})):
        model = make_model(kind, TOKENIZER, **changes)
        loss_computer, collator = LossComputer(model), COLLATORS.get(kind, COLLATORS["gpt2"])
        if world_size() > 1:
            mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
            for module in [one for name, one in model.named_modules() if name.endswith("layers.0")] + [
                model.lm_head
            ] * (kind == "llama"):
                fully_shard(module, mesh=mesh)
            fully_shard(model, mesh=mesh)
        optimizer = make_optimizer(model, settings(folder, optimizer="muon", adam_epsilon=1e-3))
        rows = list(hp.SampleStream(documents(8)))
        for _ in range(2):
            (loss_computer(model, collator(rows[rank() :: world_size()])).loss * world_size() / 300).backward()
            optimizer.step()
            optimizer.zero_grad()
        whole = [part.full_tensor() if world_size() > 1 else part for part in model.parameters()]
        results[kind] = torch.cat([part.detach().flatten() for part in whole]).tolist()
    if world_size() > 1:

        def write(draft):
            dcp.save(model.state_dict(), checkpoint_id=draft / "shards")

        CheckpointManager(folder, Disks.shared(), Retention(Stamp.new()), [], torch.device("cpu")).save(2, write, {})
        saved = folder / "checkpoint-2"
        results["damage"] = check_files(saved, read_manifest(saved))
    return results


def meters():
    logger = hp.MetricLogger()
    logger.meters["loss"].update(1 + rank(), n=1 + 2 * rank())
    logger.update(rare=7 if rank() else None)
    for _ in range(2):
        logger.synchronize_between_processes()
    noise = COLLATORS["bart"](["".join(documents(3))])["input_ids"].tolist()
    return gather([logger.loss.global_avg, logger.loss.count, logger.rare.global_avg, noise])


def pinyin(folder):
    data, collator = (
        hp.PinyinInputDataset([documents(20)], TOKENIZER),
        hp.DataCollatorForPinyin(TOKENIZER, keep_text=True),
    )
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    model = hp.PinyinInputModel.from_tokenizer(
        TOKENIZER, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes
    )
    args = settings(folder, kind=TrainingArguments, max_steps=2, train_sampling_strategy="sequential")
    (trainer := Trainer(model, args, collator, hp.SampleStream(data))).train()
    return logged(trainer)


def saved_by_rank_0_alone(folder):
    trainer = hp.PretrainTrainer(
        make_model("bart", TOKENIZER), settings(folder, max_steps=1), COLLATORS["bart"], documents(20)
    )
    trainer.train()
    if trainer.is_world_process_zero():
        trainer.save_model()


def run_all(root):
    arguments(root)  # Joins the processes.
    found = {"losses": losses(root / "a"), "metrics": metrics(root / "b"), "sharded": sharded(root / "c")}
    found["stock_trainer"] = stock_trainer(root / "stock")
    found |= {"signal": signal_to_one_rank(root / "d"), "meters": meters(), "pinyin": pinyin(root / "e")}
    found["first leg"] = elastic(root / "elastic", 2)
    saved_by_rank_0_alone(root / "alone")
    if rank() == 0:
        (root / "results.json").write_text(json.dumps(found))
    leave_job()


def run_last_leg(root):
    arguments(root)  # Joins the processes.
    found = elastic(root / "elastic")
    if rank() == 0:
        (root / "last.json").write_text(json.dumps(found))
    leave_job()
