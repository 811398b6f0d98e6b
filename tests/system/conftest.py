import shutil
from unittest import mock

import pytest

import tokenizer_samples
from chats import TURNS, chat
from harness import ROOT, Job, built_with_system_libraries, run
from reference import tiny
from reference.files import write_jsonl

# Without its native library, which conda-forge builds for AVX-512, bitsandbytes computes the same in PyTorch.
with mock.patch("ctypes.cdll.LoadLibrary", side_effect=OSError("left out on purpose")):
    import bitsandbytes  # noqa: F401


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), shards=3)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return tokenizer_samples.write_model(tmp_path_factory.mktemp("chat"), template=TURNS)


@pytest.fixture(scope="session")
def one_chat(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", [chat("a", "b")])


@pytest.fixture
def weightless(tmp_path, model):
    """The model's config alone. What is refused with it is refused before any weights load."""
    return shutil.copytree(model, tmp_path / "weightless", ignore=shutil.ignore_patterns("model*"))


@pytest.fixture
def job(tmp_path, model):
    """Two steps of four short examples."""
    data = write_jsonl(tmp_path / "train.jsonl", tiny.random_examples(8, 30))
    return Job(tmp_path, {"model.path": model, "data.path": data, "train.examples_per_step": 4, "lora.rank": 4})


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """Packed, and unpacked at another path."""
    if not (shutil.which("patchelf") and shutil.which("orterun") and built_with_system_libraries()):
        pytest.skip("needs patchelf, and a build with the system's Open MPI 4")
    folder = tmp_path_factory.mktemp("bundle")
    run([ROOT / "tools/bundle", folder / "made"])
    run(["tar", "czf", folder / "bundle.tar.gz", "-C", folder / "made", "."])
    shutil.rmtree(folder / "made")
    (folder / "moved").mkdir()
    run(["tar", "xf", folder / "bundle.tar.gz", "-C", folder / "moved"])
    return folder / "moved"
