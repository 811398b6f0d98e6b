"""`pptrain bench`."""

import json

import pytest

from harness import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_bench_needs_only_the_config_and_traces_the_schedule(job, tmp_path, weightless, device):
    options = {
        "model__path": weightless,
        "data__path": "absent",
        "train__max_length": 64,
        "hardware__micro_batch_tokens": 64,
        "hardware__chunks": 1,
    }
    flags = ["--json", "--trace", tmp_path / "trace.json", "--batch", 5]
    result = job.run("bench", *flags, ranks=2, device=device, hardware__stages=2, **options)
    report = json.loads(result.stdout)
    assert report["step_tokens"] == 4 * 64 and len(report["ranks"]) == 2
    assert report["operations"]["attention"]["calls"] == 4 * 5
    assert [rate["sequences"] for rate in report["decoding"]] == [1, 5]
    assert all(rate["tokens_per_second"] > 0 for rate in report["decoding"])
    assert 0 < report["idle_share"] < 1
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first_stage = [event["name"] for event in events if event["ph"] == "X" and event["tid"] == 0]
    assert first_stage[:4] == ["forward 1", "forward 2", "backward 1", "forward 3"]
