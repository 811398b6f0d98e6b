"""Files of a model or an adapter, changed in place by a `with` block."""

import contextlib
import json

from safetensors.torch import load_file, save_file


@contextlib.contextmanager
def edited_tensors(path):
    tensors = load_file(path)
    yield tensors
    save_file(tensors, path)


@contextlib.contextmanager
def edited_json(path):
    fields = json.loads(path.read_text())
    yield fields
    path.write_text(json.dumps(fields))
