"""GGUF exports under llama.cpp's own server, on loopback."""

import contextlib
import inspect
import json
import random
import shutil
import subprocess
import urllib.request

import pytest
import torch
import transformers as tf
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from hf_pretrain.export.gguf_vocabulary import LLAMA3_WORDS, QWEN2_WORDS
from hf_pretrain.text.tokenization.extension import extend_vocabulary
from hf_pretrain.text.tokenization.tokenizers import train_tokenizer

from ..cluster.ranks import free_port, missing
from ..launching import flags, run_recipe, started, wait_until
from ..parts import CHINESE, ENGLISH, documents, from_hub, write_jsonl
from .contract import publish
from .test_export import export
from .tiny import tiny_model

ODD = [
    "😀👍🏽 🇨🇳",
    "1999年12月31日",
    "  3.14159  2024\t",
    "Ｑ３，１２％",
    "don't I'LL",
    "\r\n\n\n",
    "café Ünïcode",
    "𠮷",
]
PROMPTS = ["长江是中国", "The river bends", "def count(x):\n", "在1999年，"]


def mixed_text(chinese, english):
    """100 KB of Chinese, English, code, digits and emoji."""
    generator, code, text = random.Random(0), inspect.getsource(json.decoder).split("\n\n"), ""
    while len(text.encode()) < 100_000:
        text += generator.choice(generator.choice([chinese, english, code, ODD]))[:300] + generator.choice(
            ["", " ", "\n"]
        )
    return text


@pytest.fixture(scope="module")
def real_text(real_data):
    def read(name):
        return [json.loads(line)["text"] for line in (real_data / name).read_text(encoding="utf-8").splitlines()]

    chinese = read("zh/wiki_drcd_converted.jsonl")
    return chinese[:600], mixed_text(chinese[600:], [text[2000:] for text in read("en/books.jsonl") if text[2000:]])


@contextlib.contextmanager
def serving(path):
    """Yields a function that posts to the server."""
    if not shutil.which("llama-server"):
        missing("llama.cpp is not installed: run make published")
    address = f"http://127.0.0.1:{(port := free_port())}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        with opener.open(f"{address}/{route}", json.dumps(body).encode() if body else None, timeout=120) as reply:
            return json.load(reply)

    def is_ready():
        with contextlib.suppress(OSError):
            return post("health")

    exact = "--offline --host 127.0.0.1 -ctk f32 -ctv f32 -fa off -t 1 -c 256 -np 1"
    with (
        open(f"{path}.log", "w") as log,
        started(["llama-server", "-m", path, "--port", str(port), *exact.split()], output=log) as server,
    ):
        wait_until(is_ready, server, 60)
        yield post


def assert_same(folder, path, text, tolerance=2e-3, new_tokens=16):
    """The ids of `text`, and each prompt's greedy tokens with their log probabilities."""
    tokenizer, model = tf.AutoTokenizer.from_pretrained(folder), tf.AutoModelForCausalLM.from_pretrained(folder)
    with serving(path) as post:
        assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer(text).input_ids
        for prompt in PROMPTS:
            ids = tokenizer(prompt, return_tensors="pt").input_ids
            for _ in range(new_tokens):  # The server fails on half a character. So it writes "a", and tells its choice.
                reply = post("completion", prompt=ids[0].tolist(), n_predict=1, n_probs=1, grammar='root ::= "a"')
                (found,), own = reply["completion_probabilities"][0]["top_logprobs"], model(ids).logits[0, -1]
                assert found["id"] == own.argmax() or tolerance > 0.01  # In 16 bits, two tokens may swap places.
                assert found["logprob"] == pytest.approx(own.log_softmax(-1).max().item(), abs=tolerance)
                ids = torch.cat([ids, own.argmax().view(1, 1)], 1)
        if tokenizer.chat_template:
            chat = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
            own = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            assert post("apply-template", messages=chat)["prompt"] == own
            assert post("tokenize", content=own)["tokens"] == tokenizer(own, add_special_tokens=False).input_ids


def assert_same_completion(folder, path):
    """As a user would run it."""
    tokenizer, model = tf.AutoTokenizer.from_pretrained(folder), tf.AutoModelForCausalLM.from_pretrained(folder)
    options = "--offline --temp 0 -n 24 -no-cnv -ctk f32 -ctv f32 -fa off -t 1 -c 256".split()
    words = ["llama-completion", "-m", path, "-p", PROMPTS[0], *options]
    outputs = (subprocess.run(words, capture_output=True, check=True).stdout for _ in range(10))
    # One time in ten it exits before its thread has printed all. A whole output ends in a blank line.
    printed = next(output for output in outputs if output.endswith(b"\n\n"))
    ids = model.generate(**tokenizer(PROMPTS[0], return_tensors="pt"), max_new_tokens=24, do_sample=False)[0]
    text = printed.decode(errors="replace").replace(" [end of text]", "")
    assert text.rstrip() == tokenizer.decode(ids, skip_special_tokens=True).rstrip() != PROMPTS[0]


@pytest.mark.parametrize("architecture", ["qwen3", "llama"])
def test_a_chinese_model_from_scratch(architecture, real_text, tmp_path):
    more = f"--architecture {architecture} --max_steps 30 --max_length 64 --vocab_size 4000 --num_previews 0"
    assert run_recipe("causal_lm", flags(write_jsonl(tmp_path / "zh.jsonl", real_text[0]), tmp_path / "run", more)) == 0
    assert export(tmp_path / "run", "--format", "gguf", output=tmp_path / "gguf") == 0
    assert_same(tmp_path / "run", tmp_path / "gguf/model.gguf", real_text[1])
    assert_same_completion(tmp_path / "run", tmp_path / "gguf/model.gguf")


@pytest.mark.slow
def test_smollm2_with_added_tokens(real_text, tmp_path):
    published = from_hub(tf.AutoTokenizer, name := "HuggingFaceTB/SmolLM2-135M")
    more = f"--model_name_or_path {name} --extend_vocab 2000 --use_peft --max_steps 1 --max_eval_samples 1"
    texts = [*real_text[0], *(f"In {year} it had {year % 97}999." for year in range(1900, 2030))]
    assert run_recipe("causal_lm", flags(write_jsonl(tmp_path / "zh.jsonl", texts), run := tmp_path / "run", more)) == 0
    assert export(run / "checkpoint-1", "--format", "gguf", output=tmp_path / "model.gguf") == 0
    assert_same(run, tmp_path / "model.gguf", real_text[1], new_tokens=8)
    assert_same_completion(run, tmp_path / "model.gguf")

    tokenizer, own = (
        tf.AutoTokenizer.from_pretrained(run),
        Tokenizer.from_file(tf.utils.cached_file(name, "tokenizer.json")),
    )
    rows = [(line, tokenizer(line).input_ids) for line in real_text[1].splitlines(True)]
    unchanged = [(line, ids) for line, ids in rows if max(ids) < len(published)]
    assert 300 < len(unchanged) < len(rows) and all(own.encode(line).ids == ids for line, ids in unchanged)
    assert tokenizer.tokenize("1999") == list("1999")


def other_tokenizer(kind):
    """As Llama 2, Llama 3, Qwen2 and GPT-2 have them, and then extended."""
    backend = Tokenizer(models.BPE(byte_fallback=kind == "llama2", ignore_merges=kind == "llama3"))
    special, bytes_as_pieces = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)] * (kind == "llama2")
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")
    words = pre_tokenizers.Split(Regex(QWEN2_WORDS if kind == "qwen2" else LLAMA3_WORDS), "isolated")
    steps = {"llama2": pre_tokenizers.Metaspace(), "gpt2": whole}
    backend.pre_tokenizer, backend.decoder = (
        steps.get(kind, pre_tokenizers.Sequence([words, whole])),
        decoders.ByteLevel(),
    )
    alphabet = [] if kind == "llama2" else whole.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=special + bytes_as_pieces, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*ENGLISH, "1999 2024", *inspect.getsource(json.encoder).split("\n")], trainer)
    spec = json.loads(backend.to_str())
    backend = Tokenizer.from_str(json.dumps(spec | {"added_tokens": spec["added_tokens"][:3]}))
    if kind == "llama2":
        backend.decoder = decoders.Metaspace()
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    backend.post_processor = processors.TemplateProcessing(
        "$A" if kind == "gpt2" else "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
    assert extend_vocabulary(tokenizer, documents(50), 150) > 100
    return tokenizer


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("kind", "tokenizer", "changes", "dtype"),
    [
        (
            "llama",
            "llama2",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "attention_bias": True},
            "fp32",
        ),
        ("llama", "llama3", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "mlp_bias": True}, "fp32"),
        ("mistral", "llama2", {"sliding_window": None}, "fp16"),
        ("qwen2", "qwen2", {}, "fp32"),
        ("qwen3", "gpt2", {"rope_parameters": YARN, "head_dim": 32}, "fp32"),
        ("qwen3", "ours", {}, "bf16"),
    ],
)
def test_the_other_families_tokenizers_and_types(kind, tokenizer, changes, dtype, tmp_path):
    tokenizer = train_tokenizer(documents(50), 500, causal=True) if tokenizer == "ours" else other_tokenizer(tokenizer)
    tokenizer.save_pretrained(folder := tmp_path / "model")
    shape = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": len(tokenizer) + 5, "initializer_range": 0.2}
    tiny_model("causal", kind, **shape | changes).save_pretrained(folder)
    assert export(folder, "--format", "gguf", "--dtype", dtype, output=tmp_path / "model.gguf") == 0
    assert_same(folder, tmp_path / "model.gguf", mixed_text(CHINESE, ENGLISH), 2e-3 if dtype == "fp32" else 0.3, 4)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gpt2", {}, "is of type gpt2"),
        ("mistral", {}, "has a sliding window"),
        ("llama", {"hidden_act": "gelu"}, "uses gelu"),
    ],
)
def test_another_architecture_is_sent_to_the_converter(kind, changes, reason, tmp_path, capsys):
    assert (
        export(publish(tmp_path / "start", "causal", kind, **changes), "--format", "gguf", output=tmp_path / "out") == 2
    )
    errors = capsys.readouterr().err
    assert reason in errors and "convert_hf_to_gguf.py" in errors and not (tmp_path / "out").exists()


def test_a_normalizer_that_llama_cpp_lacks_is_refused(tmp_path, capsys):
    backend = (tokenizer := other_tokenizer("llama2")).backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(" ", "▁")])
    tokenizer.save_pretrained(tmp_path)
    tiny_model("causal", "llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    assert (
        export(tmp_path, "--format", "gguf", output=tmp_path) == 2 and "would not cut text" in capsys.readouterr().err
    )


def test_wordpiece_is_refused(text, tmp_path, capsys):
    assert run_recipe("causal_lm", flags(text, tmp_path / "run", "--max_steps 1 --tokenizer_kind wordpiece")) == 0
    assert export(tmp_path / "run", "--format", "gguf", output=tmp_path / "out.gguf") == 2
    assert "this WordPiece tokenizer" in capsys.readouterr().err and not any(tmp_path.glob("*out.gguf*"))
