"""What came in goes out: continue a tiny model, and check the final folder against what was trained.

python -m tests.published.contract [FAMILY ...] tries every architecture that transformers has.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from hf_pretrain.cli import main
from hf_pretrain.runner import recipe

from ..launching import flags, history, run_recipe
from ..parts import documents, write_jsonl
from .tiny import LOADERS, SIZE, byte_tokenizer, logits, tiny_model

MODES = {
    "full": "",
    "lora": "--use_peft --lora_r 2",
    "tokens": "--extend_vocab 7",
    "lora_tokens": "--use_peft --lora_r 2 --extend_vocab 7",
}
RECIPES = {"causal": "causal_lm", "multimodal": "causal_lm", "encoder": "mlm", "seq2seq": "t5"}


def publish(folder, family, kind, **changes):
    tiny_model(family, kind, **changes).save_pretrained(folder)
    byte_tokenizer("<s> $A" if RECIPES[family] == "causal_lm" else "<s> $A </s>").save_pretrained(folder)
    return folder


def with_own_head(folder):
    stored = load_file(folder / "model.safetensors")
    save_file(stored | {"lm_head.weight": 0.1 * torch.randn(SIZE, 32)}, folder / "model.safetensors")
    return folder


def train(family, start, text, out, more=""):
    """The exit status, and the logits of the model in memory when its training ended."""
    seen = []

    def note(run, *rest, save=recipe.save_final_model):
        with run.accelerator.autocast():
            seen.append(logits(run.model, len(run.collator.tokenizer) - 1))
        save(run, *rest)

    common = "--max_steps 2 --learning_rate 1e-2 --max_eval_samples 2 --num_previews 1"
    with mock.patch.object(recipe, "save_final_model", note):
        status = run_recipe(RECIPES[family], flags(text, out, f"--model_name_or_path {start} {common} {more}"))
    return status, seen[0] if seen else None


def check(family, start, text, out, mode):
    """Returns None if the contract holds, or the reason for a refusal before step 1."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status, trained = train(family, start, text, out, MODES[mode])
    if status:
        assert status == 2 and not any("loss" in line for line in history(out)), errors.getvalue()
        return re.search("error: (.*)", errors.getvalue())[1]
    size = SIZE + 7 * ("tokens" in mode)
    model, report = LOADERS[family].from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert len(tf.AutoTokenizer.from_pretrained(out)) == size == trained.shape[-1]
    torch.testing.assert_close(logits(model, size - 1), trained, atol=2e-4, rtol=1e-3)

    before, after = (load_file(folder / "model.safetensors") for folder in (start, out))
    assert before.keys() <= after.keys(), before.keys() - after.keys()
    for name, tensor in before.items():  # A few models have more rows than tokens.
        assert after[name].shape == tuple(n + (size - SIZE) * (n - SIZE in (0, 1, 8)) for n in tensor.shape), name
    assert any(not torch.equal(before[name], after[name]) for name in before if before[name].shape == after[name].shape)

    main(["export", str(out / "checkpoint-2"), "--output", str(out / "exported")])
    exported = load_file(out / "exported/model.safetensors")
    torch.testing.assert_close({name: exported[name] for name in after}, after, atol=1e-6, rtol=0)
    assert not any(LOADERS[family].from_pretrained(out / "exported", output_loading_info=True)[1].values())
    return None


def survey(family, kind, text, folder):
    try:
        start = publish(folder / "start", family, kind)
        logits(LOADERS[family].from_pretrained(start), SIZE - 1)
    except Exception as error:
        return f"no tiny model that runs on text alone ({error!r:.100})"
    results = []
    for mode in MODES:
        try:
            reason = check(family, start, text, folder / mode, mode)
            results.append(f"{mode}: " + (f"refused ({reason:.200})" if reason else "ok"))
        except (Exception, SystemExit) as error:
            results.append(f"{mode}: FAILED ({error!r:.300})")
    return "; ".join(results)


if __name__ == "__main__":
    for family in sys.argv[1:] or LOADERS:
        kinds = [kind for kind, name in tf.CONFIG_MAPPING.items() if name in LOADERS[family]._model_mapping]
        for kind in kinds:
            with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
                result = survey(family, kind, write_jsonl(Path(name, "text.jsonl"), documents(40)), Path(name))
            print(family, kind, result, flush=True)
