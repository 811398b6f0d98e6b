"""Reading and comparing what runs leave in their output folders."""

import json

import h5py
import numpy as np
from safetensors.numpy import load_file

from reference.files import read_metrics


def steps_done(output):
    path = output / "metrics.jsonl"
    return path.read_text().count('"loss"') if path.exists() else 0


def checkpoints(output):
    return sorted((output / "checkpoints").glob("*.h5"))


def saved_step(output):
    return max((int(path.stem.split("-")[1]) for path in checkpoints(output)), default=0)


def progress_of(output):
    with h5py.File(checkpoints(output)[-1]) as file:
        return json.loads(file["progress"][()])


def adapter_in(output, name="adapter"):
    return load_file(output / name / "adapter_model.safetensors")


def rows_of(output):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in read_metrics(output, "step")]


def assert_identical(output, unbroken):
    assert rows_of(output) == rows_of(unbroken)
    for path in unbroken.glob("*adapter/*"):
        content = (output / path.relative_to(unbroken)).read_bytes()
        assert content == path.read_bytes() or path.name == "adapter_config.json"  # that names the model's path


def assert_alike(output, unbroken, bound=1e-4):
    """Up to rounding. Only the B matrices count, since they start at 0 and hold nothing but what was learned."""
    for having in ("loss", "eval_loss"):
        rows, expected = read_metrics(output, having), read_metrics(unbroken, having)
        assert [row["step"] for row in rows] == [row["step"] for row in expected]
        np.testing.assert_allclose([row[having] for row in rows], [row[having] for row in expected], rtol=bound)
    learned, wanted = (
        np.concatenate([values.ravel() for name, values in sorted(adapter_in(folder).items()) if "lora_B" in name])
        for folder in (output, unbroken)
    )
    assert np.linalg.norm(learned - wanted) < 10 * bound * np.linalg.norm(wanted)
