import json
import sys
from pathlib import Path

from hf_pretrain.distributed.collectives import leave_job, rank
from tests.launched.scenarios import elastic
from tests.parts import arguments

root = Path(sys.argv[1])
arguments(root)
found = elastic(root / "elastic")
if rank() == 0:
    (root / "last.json").write_text(json.dumps(found))
leave_job()
