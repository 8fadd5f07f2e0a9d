"""What only a card can show: that bf16, compiled blocks and the fused loss train as eager fp32 does."""

import shutil

import pytest

from ..cluster.runs import series
from ..launching import flags, run_recipe

STEPS = "--max_steps 36 --save_steps 18 --logging_steps 1 --num_previews 0 --max_length 64 --dropout 0"
PLAIN = "--bf16 false --tf32 false --torch_compile false --chunked_loss false --attn_implementation eager"
SHALLOW = "--config_overrides num_hidden_layers=2"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "more"),
    [("causal_lm", SHALLOW), ("causal_lm", f"{SHALLOW} --isolate_documents"), ("bart", "")],
    ids=["causal", "isolated", "bart"],
)
def test_it_follows_eager_fp32_and_resumes_from_the_same_loss(recipe, more, text_file, tmp_path):
    def losses(name, own):
        words = flags(text_file, tmp_path / name, f"{STEPS} --optimizer adamw --learning_rate 1e-3 {more} {own}")
        assert run_recipe(recipe, words) == 0
        return series(tmp_path / name)

    plain, fast = losses("plain", PLAIN), losses("fast", "--torch_compile")
    log = (tmp_path / "fast/train.log").read_text()
    assert "Compiled in" in log and "cannot compile" not in log
    assert fast == pytest.approx(plain, abs=0.05) and fast[-1] < fast[0] - 0.5

    shutil.copytree(tmp_path / "fast/checkpoint-18", tmp_path / "resumed/checkpoint-18")
    resumed = losses("resumed", "")
    assert resumed[18] == pytest.approx(fast[18], rel=1e-5)
    assert resumed == pytest.approx(fast, abs=0.02)  # Attention's backward pass adds in no fixed order.
