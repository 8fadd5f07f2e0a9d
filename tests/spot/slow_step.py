"""The BART recipe, with a second step that takes 20 seconds."""

import time

from hf_pretrain.recipes.bart import main

from hf_pretrain.training.run import TrainingRun

count_labels = TrainingRun.count_labels


def slowly(run, batches):
    if run.step == 1:
        (run.folder.path / "in-step-2").touch()
        time.sleep(20)
    return count_labels(run, batches)


TrainingRun.count_labels = slowly
main()
