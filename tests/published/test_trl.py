"""A model from scratch is ready for TRL."""

import datasets
import transformers as tf
from trl import SFTConfig, SFTTrainer

from ..launching import flags, run_recipe

QUESTION = [{"role": "user", "content": "今天天气好吗？"}]


def test_it_learns_to_answer_and_to_stop_with_no_new_token(text, tmp_path):
    assert run_recipe("causal_lm", flags(text, run := tmp_path / "run", "--max_steps 2")) == 0
    chats = datasets.Dataset.from_dict({"messages": [[*QUESTION, {"role": "assistant", "content": "很好。\n😀"}]] * 8})
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "loss_type": "nll"}
    args = SFTConfig(tmp_path / "chat", max_steps=40, learning_rate=3e-3, assistant_only_loss=True, **quiet)
    (trainer := SFTTrainer(str(run), args, train_dataset=chats)).train()
    trainer.save_model()
    assert len({tf.AutoConfig.from_pretrained(tmp_path / name).vocab_size for name in ("run", "chat")}) == 1
    reply = tf.pipeline("text-generation", str(tmp_path / "chat"))(QUESTION, do_sample=False, max_new_tokens=20)
    assert reply[0]["generated_text"][-1] == {"role": "assistant", "content": "很好。\n😀"}
