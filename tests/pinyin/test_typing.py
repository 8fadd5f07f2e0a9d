import io

import pytest
import torch
import transformers as tf

import hf_pretrain as hp
from hf_pretrain.cli import main
from hf_pretrain.pinyin.syllables import KEY_IDS
from hf_pretrain.text.tokenization.tokenizers import train_tokenizer

from ..parts import CHINESE, arguments, from_hub, make_model

TEXTS = [*CHINESE, "他受到表扬，知道策略。", "她的妈妈来了。"]
TOKENIZER = train_tokenizer(TEXTS, 500, "wordpiece")


def train(folder, steps, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    model = hp.PinyinInputModel.from_tokenizer(TOKENIZER, initializer_range=0.1, **sizes)
    data = hp.PinyinInputDataset([TEXTS], TOKENIZER, max_context=6, **settings)
    args = arguments(folder, max_steps=steps, per_device_train_batch_size=64, logging_steps=100)
    (trainer := hp.PretrainTrainer(model, args, hp.DataCollatorForPinyin(TOKENIZER), data)).train()
    trainer.save_model()
    return hp.InputMethod.from_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pinyin")


@pytest.fixture(scope="module")
def ime(folder):
    return train(folder, 150, abbreviated_share=0.4)


def texts(ime, keys, **settings):
    return [text for text, _ in ime.candidates(keys, **settings)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("nihao", "你好"),
        ("NI HAO", "你好"),
        ("xi'an", "西安"),
        ("zg", "中国"),
        ("zhongg", "中国"),
        ("yinha", "银行"),
        ("nüshi", "女士"),
        ("celue", "策略"),
    ],
)
def test_keys_as_people_type_them(ime, keys, expected):
    found = ime.candidates(keys)
    assert expected in [text for text, _ in found[:2]]
    assert [score for _, score in found] == sorted((score for _, score in found), reverse=True)


def test_only_what_fits_comes_back(ime):
    assert {"先", "西安"} <= set(texts(ime, "xian")) and "先" not in texts(ime, "xi'an")
    assert set(texts(ime, "dao")) >= {"到", "道"} and "受" not in texts(ime, "dao", k=100)
    assert texts(ime, "lv'")[0] == "绿" and "路" not in texts(ime, "lv'", k=100) and "路" in texts(ime, "lu'")
    assert [ime.candidates(keys) for keys in ("", "iii", "n1", "你", "'")] == [[]] * 5
    assert texts(ime, "zuan'")[0] == "钻"  # The model has no token for it.
    with pytest.raises(hp.InputError, match="more than 512 keys"):
        ime.candidates("a" * 10**6)


def test_context_decides(ime):
    assert (texts(ime, "ta", suffix="的妈妈")[0], texts(ime, "ta", suffix="受到表扬")[0]) == ("她", "他")


def test_precision_beats_the_baseline_on_what_it_has_learnt(ime):
    data = [hp.PinyinInputDataset([TEXTS], TOKENIZER, max_context=6)]
    results = hp.evaluate_typing(ime, data, data, runs=30)
    assert len(results) == 20 and results["eval_p_at_10_full"] >= results["eval_p_at_1_full"] >= 0.8
    assert results["eval_p_at_1_abbreviated"] > results["eval_baseline_p_at_1_abbreviated"] + 0.3
    assert results["eval_clause_char_accuracy"] >= results["eval_clause_p_at_1"] >= 0.8
    assert results["eval_clause_p_at_10_with_prefix"] >= results["eval_clause_p_at_1_with_prefix"] >= 0.8


def test_the_gold_character_is_always_allowed(ime):
    batch = hp.DataCollatorForPinyin(TOKENIZER)([hp.PinyinInputDataset([["到"]], TOKENIZER)[0]])
    assert ime.model(**batch | {"labels": torch.tensor(TOKENIZER.convert_tokens_to_ids(["受"]))}).loss < 30


def test_log_probs_are_those_of_the_whole_head(ime):
    batch = hp.DataCollatorForPinyin(TOKENIZER)(hp.PinyinInputDataset([TEXTS], TOKENIZER).__getitems__(range(0, 60, 6)))
    del batch["labels"]
    batch["pinyin_ids"][0] = KEY_IDS["zuan"] * (batch["pinyin_ids"][0] > 0)  # The model has no token for it.
    found, expected = ime.model.log_probs(**batch).exp(), ime.model(**batch).logits.softmax(-1)
    torch.testing.assert_close(found[1:], expected[1:])
    assert not found[0].any()
    assert not ime.model.log_probs(**{name: values[:1] for name, values in batch.items()}).exp().any()


def test_the_mode_is_saved_and_a_mismatch_warns(tmp_path, caplog):
    abbreviated = train(tmp_path, 1, py_style_weight=(0, 1, 1))
    abbreviated.candidates("zg")
    assert "never trained" not in caplog.text
    abbreviated.candidates("nihao")
    assert "never trained on full pinyin" in caplog.text


def test_the_prompt_carries_the_chosen_text_on(ime, folder, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("nihao\n99\n1\n,\niii\nzhongguo\n\nxian\n/back\n"))
    main(["ime", str(folder)])
    output = capsys.readouterr().out
    assert (
        "1 你好" in output and "你好，中国> " in output and "Nothing fits" in output and output.endswith("\n你好，中\n")
    )


def test_a_model_made_from_bert_starts_as_that_bert(tmp_path):
    (bert := make_model("bert", TOKENIZER).eval()).save_pretrained(tmp_path)
    model = hp.PinyinInputModel.from_bert(tmp_path, TOKENIZER)
    rows = hp.PinyinInputDataset([TEXTS], TOKENIZER).__getitems__(range(0, 60, 6))
    for row, logits in zip(rows, model(**hp.DataCollatorForPinyin(TOKENIZER)(rows)).logits, strict=True):
        ids = TOKENIZER(
            row["prefix"] + row.history + "[MASK]" * (len(row.run) - len(row.history)) + row["suffix"],
            return_tensors="pt",
        )
        expected = bert(**ids).logits[ids.input_ids == TOKENIZER.mask_token_id][0].log_softmax(0)
        weights = model.fits[KEY_IDS[row["pinyin"][len(row.history)]]] / 255
        fits = logits > -1000
        assert fits[row["label"]] and fits.sum() < 20
        torch.testing.assert_close(logits[fits], (expected + weights.log())[fits], atol=1e-5, rtol=0)


def test_bert_base_chinese_types_with_no_training():
    name = "google-bert/bert-base-chinese"
    ime = hp.InputMethod(hp.PinyinInputModel.from_bert(name, tokenizer := from_hub(tf.AutoTokenizer, name)), tokenizer)
    assert texts(ime, "yinhang", prefix="他去", suffix="取钱。", k=1) == ["银行"]
    # 期 is read ji in a few old phrases; and after a wrong first character, no second one is likely.
    assert texts(ime, "shiji", prefix="这些作品经历多个", suffix="的口头传承", k=1) == ["世纪"]
    assert texts(ime, "liliang", prefix="他重视人民抗金", suffix="，缔造了", k=1) == ["力量"]
