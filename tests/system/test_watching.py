"""The progress bar, TensorBoard's event files, and report.html."""

import contextlib
import html.parser
import os
import pty
import re
import shutil
import subprocess

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reference.files import read_metrics
from runs import killed_after, with_chance


def shown_on_a_terminal(command):
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(map(str, command), stdin=subprocess.DEVNULL, stderr=terminal):
        os.close(terminal)
        with contextlib.suppress(OSError):  # reading fails once the job has ended
            while part := os.read(screen, 65536):
                shown += part
    os.close(screen)
    return shown


def test_a_terminal_gets_a_bar_and_a_log_gets_plain_lines(job):
    options = {"ranks": 2, "train__steps": 400}
    assert not re.search("[\r\033]", job.run(**options).stderr)
    shown = shown_on_a_terminal(job.command(**options))
    assert re.search(rb"Training \[#*-*\] +\d+%  step \d+/400  loss [\d.]+  \d+ tokens/s  \w+ left", shown)


def test_tensorboard_reads_each_step_once_after_a_resume(job):
    with_chance(job, 8)
    job.run(status=-9, **killed_after(4))
    output = job.train(output_dir=job.output)
    events = EventAccumulator(str(output / "tensorboard")).Reload()
    for tag, key in {"train/loss": "loss", "train/learning_rate": "learning_rate", "eval/loss": "eval_loss"}.items():
        rows = read_metrics(output, key)
        assert [event.step for event in events.Scalars(tag)] == [row["step"] for row in rows]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([row[key] for row in rows])


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_report_is_whole_self_contained_and_keeps_text_as_text(job, model, tmp_path):
    name = "<img src=x onerror='alert(1)'>&amp;"
    options = {"output_dir": tmp_path / name, "model__path": shutil.copytree(model, tmp_path / f"model {name}")}
    page = Page(with_chance(job, 4).train(ranks=2, **options) / "report.html")
    assert f"model {name}" in page.text
    assert not page.tags & {"img", "script", "link"} and not page.attributes & {"src", "href", "http-equiv"}
    for part in (
        "Step 4 of 4",
        "Loss",
        "evaluation",
        "Gradient norm",
        "Epochs: 0.80",
        "Best evaluation loss",
        "learning_rate = 0.001",
        "Learning rate",
        "Tokens a second",
        "Memory",
        "Rank 1, idle",
    ):
        assert part in page.text


def test_the_report_of_a_run_under_way_reloads_itself(job):
    with_chance(job, 400).run(status=-9, **killed_after(4))
    assert "http-equiv" in Page(job.output / "report.html").attributes
