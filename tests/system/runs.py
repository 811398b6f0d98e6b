"""Settings for runs that are to be interrupted."""

from harness import BUILD
from reference import tiny
from reference.files import write_jsonl


def with_chance(job, steps):
    """Makes the job one that has shuffling, dropout, several epochs and evaluations."""
    data = write_jsonl(job.folder / "more.jsonl", tiny.random_examples(22, 30))
    job.settings.update({"data.path": data, "data.eval_fraction": 0.1, "lora.dropout": 0.1, "train.steps": steps})
    job.settings.update({"train.eval_every": max(3, steps // 4), "optimizer.learning_rate": 1e-3})
    return job


def faulty_disk(folder, **settings):
    """The environment for tests/disk_faults.cpp."""
    variables = {f"DISK_{name.upper()}": str(value) for name, value in settings.items()}
    return {"LD_PRELOAD": str(BUILD / "disk-faults.so"), "DISK_FOLDER": str(folder), **variables}


def after_each(steps, command):
    """Settings under which a job saves after so many steps, and then runs the command."""
    return {"checkpoint__every_steps": steps, "checkpoint__copy_command": command, "checkpoint__fetch_command": "true"}


def throttled(folder, seconds=0.3):
    """Settings under which a job saves each step, and crawls for as long as the returned file exists."""
    hold = folder / "hold"
    hold.touch()
    return hold, after_each(1, f"test ! -e {hold} || sleep {seconds}")


def killed_after(step, first="true"):
    """Settings under which a job dies once that step's checkpoint is safe."""
    command = f'{first}; case $PPTRAIN_CHECKPOINT in *0{step}.h5) kill -s KILL "$PPID";; esac'
    return after_each(step, command)


def stalled_after(step):
    """Settings under which a job saves each step, and waits for a signal at the save after this step's."""
    return after_each(1, f"case $PPTRAIN_CHECKPOINT in *-{step:06}.h5) sleep 999;; esac")
