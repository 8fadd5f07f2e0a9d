import math

import pytest
import torch

from hf_pretrain import MetricLogger, SmoothedValue


def test_statistics():
    meter = SmoothedValue(3, "{value:.0f} of at most {max:.0f}")
    for value, n in [(9, 1), (1, 1), (torch.tensor(4.0, requires_grad=True), 2), (2, torch.tensor(1))]:
        meter.update(value, n)
    meter.synchronize_between_processes()
    assert (meter.median, meter.avg, meter.global_avg, meter.count, str(meter)) == (2, 2.75, 4, 5, "2 of at most 4")


def test_an_empty_meter_is_nan():
    meter = SmoothedValue()
    assert all(map(math.isnan, (meter.median, meter.avg, meter.global_avg, meter.max, meter.value)))
    assert str(meter) == "nan (nan)"


@pytest.mark.parametrize(("items", "lines"), [([1, 2, 3, 4], 4), (iter([1, 2, 3, 4]), 3), ([], 1)])
def test_log_every_with_and_without_a_length(items, lines, capsys):
    meters = MetricLogger(" | ")
    for item in meters.log_every(items, 2, "epoch"):
        meters.update(loss=item, absent=None)
    output = capsys.readouterr().out.splitlines()
    assert len(output) == lines and "Total time" in output[-1]
    assert lines == 1 or (meters.loss.global_avg == 2.5 and "| loss: 2.0000 (2.0000) |" in output[1])
    assert not hasattr(meters, "absent")
