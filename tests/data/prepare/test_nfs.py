"""Two rules of NFS, on a local disk: it remembers "not found", and cannot delete a file that is mapped."""

import os
import threading
from pathlib import Path

import psutil
import pytest

from hf_pretrain import prepare
from hf_pretrain.data.report.survey import report_from_ids
from hf_pretrain.storage import cache_folder, cached, is_visible

from ...parts import make_tokenizer


def test_an_entry_that_another_node_has_built_is_used(monkeypatch):
    entry = cached("nfs/entry", Path.mkdir)
    exists = Path.exists
    monkeypatch.setattr(Path, "exists", lambda path: not path.is_relative_to(cache_folder()) and exists(path))
    assert cached("nfs/entry", lambda path: pytest.fail("It was built again.")) == entry


def test_a_path_is_waited_for(tmp_path):
    assert not is_visible(tmp_path / "a/b", seconds=0.1)
    threading.Timer(0.3, os.makedirs, [tmp_path / "a/b"]).start()
    assert is_visible(tmp_path / "a/b", seconds=60)


def test_no_mapped_file_is_deleted(text_file, tmp_path, monkeypatch):
    unlink, mapped = os.unlink, []

    def watched(path, *, dir_fd=None):
        name = os.path.realpath(path if dir_fd is None else f"/proc/self/fd/{dir_fd}/{path}")
        mapped.extend(one.path for one in psutil.Process().memory_maps() if one.path == name)
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", watched)
    corpus = prepare(text_file, tmp_path, make_tokenizer("wordpiece"), deduplicate=True)
    report_from_ids(corpus, None, 1000)
    assert corpus.num_tokens and not mapped
