import io
import os
import threading

import pyarrow as pa
import pyarrow.parquet
import pytest

from ..cluster.ranks import missing
from ..hub.stand_in import Hub
from ..parts import distinct_documents, make_tokenizer
from . import s3 as seaweedfs
from .runs import HUB_TOKEN, Runs

TEXTS = distinct_documents(8000, sentences=4)


@pytest.fixture(scope="session", autouse=True)
def endpoints(tmp_path_factory):
    """Set before the first run is forked, since the Hub's client reads them when it is imported."""
    if not seaweedfs.is_offline():
        missing("needs a network of its own: run make streaming")
    server = Hub()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(seaweedfs.VARIABLES, HF_ENDPOINT=server.url, HF_HOME=str(tmp_path_factory.mktemp("home")))
    return server


@pytest.fixture(scope="session")
def files():
    """A Parquet corpus in four files."""

    def parquet(texts):
        pyarrow.parquet.write_table(
            pa.table({"text": texts}), out := io.BytesIO(), row_group_size=10, write_statistics=False
        )
        return out.getvalue()

    return {f"data/train-{number}.parquet": parquet(TEXTS[number::4]) for number in range(4)}


@pytest.fixture
def hub(endpoints, files):
    endpoints.token, endpoints.fault, endpoints.sent = HUB_TOKEN, lambda kind: None, 0
    endpoints.branches["main"][1:] = []
    endpoints.add_commit("main", "Add the text", files)
    return endpoints


@pytest.fixture(scope="session")
def s3(tmp_path_factory, files):
    """Its ports are fixed, so only one module uses it."""
    if not seaweedfs.is_installed():
        missing("SeaweedFS is not installed")
    server = seaweedfs.Server(tmp_path_factory.mktemp("s3"))
    server.fs.pipe({f"data/corpus/{name}": content for name, content in files.items()})
    yield server
    server.stop()


@pytest.fixture(scope="session")
def saved_tokenizer(tmp_path_factory):
    make_tokenizer("wordpiece").save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture
def runs(tmp_path, saved_tokenizer):
    return Runs(tmp_path, saved_tokenizer)


@pytest.fixture(scope="session")
def local(tmp_path_factory, files):
    (folder := tmp_path_factory.mktemp("local") / "corpus/data").mkdir(parents=True)
    for name, content in files.items():
        (folder.parent / name).write_bytes(content)
    return folder.parent


@pytest.fixture(scope="session")
def left_alone(tmp_path_factory, local, saved_tokenizer):
    """The samples and the weights of a run on the local files that nothing disturbed."""
    runs = Runs(tmp_path_factory.mktemp("left-alone"), saved_tokenizer)
    runs.train(f"--train_file {local}").check()
    return runs.outcome()
