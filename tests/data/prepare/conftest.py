import pytest


@pytest.fixture
def small_shards(monkeypatch):
    for name, value in {"batches._BATCH_CHARS": 700, "shards._STRIDE": 1000, "shards._SHARD_TOKENS": 2000}.items():
        monkeypatch.setattr(f"hf_pretrain.data.prepare.{name}", value)
    monkeypatch.setattr("hf_pretrain.text.reading.chunks.CHUNK_BYTES", 4000)
