"""Under FSDP2, no rank holds the whole model to start, save or resume."""

import json
import re
import threading
import time
from pathlib import Path

import pytest
import torch
import transformers as tf

import hf_pretrain as hp

from ..parts import documents, make_tokenizer
from .ranks import run

RANKS = 4
SHAPE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 4}


class Peak(threading.Thread):
    """The most private memory since `restart`, over what was in use then. Mapped files can be evicted, and are free."""

    def __init__(self):
        super().__init__(daemon=True)
        self.restart()
        self.start()

    @staticmethod
    def now():
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def restart(self):
        self.base = self.peak = self.now()

    def run(self):
        while True:
            self.peak = max(self.peak, self.now())
            time.sleep(0.002)

    def added(self):
        return self.peak - self.base


def measure(folder, start, steps):
    from hf_pretrain.recipes.causal_lm import CausalArguments

    words = f"--output_dir {folder}/out {start} {folder}/start --max_length 8 --per_device_train_batch_size 1"
    found = {}

    class Watch(tf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            found["start"] = peak.added()

        def on_step_end(self, *_, **__):
            peak.restart()

        def on_save(self, *_, **__):
            found["save"] = peak.added()

    with hp.Recipe(CausalArguments, f"{words} --max_steps {steps} --eval_strategy no".split()) as recipe:
        collator, peak = hp.DataCollatorForCausalLM(make_tokenizer("wordpiece"), 8), Peak()
        model = recipe.load_model(tf.AutoModelForCausalLM, collator, None)
        size = 4 * model.num_parameters()
        stream = hp.SampleStream(documents(8))
        run = recipe.plan_run(model, collator, stream)
        hp.PretrainTrainer(model, recipe.args, collator, stream, callbacks=[Watch()], run=run).train()
        shares = {name: added / size for name, added in found.items()}
        (folder / f"{steps}-{recipe.args.process_index}.json").write_text(json.dumps(shares))


@pytest.mark.parametrize("start", [pytest.param("--config_name", marks=pytest.mark.all_pairs), "--model_name_or_path"])
def test_each_rank_adds_little_more_than_its_share(start, tmp_path):
    config = tf.LlamaConfig(vocab_size=len(make_tokenizer("wordpiece")), **SHAPE)
    if start == "--config_name":
        config.save_pretrained(tmp_path / "start")
    else:
        tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "start")
    for steps in (1, 2) if start == "--config_name" else (1,):
        run(measure, [tmp_path, start, steps], "fsdp2_large", RANKS, precision="no").check()
        for rank in range(RANKS):
            added = json.loads((tmp_path / f"{steps}-{rank}.json").read_text())
            print(start, steps, rank, added)
            # In units of the whole model. Its share is a quarter, and with AdamW's two moments three quarters.
            assert 0.2 < added["start"] < (0.6 if steps == 1 else 1.2) and added["save"] < 1
