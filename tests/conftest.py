import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from slurmtune_trainer.core.garbage import collect_rarely

collect_rarely()  # before torch is imported

from support.tiny import alpaca_rows, make_model, pair_rows, text_rows, write_jsonl, xlam_rows  # noqa: E402

# Tests share few cores, and on a tiny model threads only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell has its background jobs ignore Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A profile file in the developer's home would send the commands to their own cluster.
os.environ["XDG_CONFIG_HOME"] = str(Path(__file__).with_name("no-config"))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def alpaca(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "alpaca.jsonl", alpaca_rows())


@pytest.fixture(scope="session")
def xlam(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "xlam.jsonl", xlam_rows())


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", pair_rows())


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "texts.jsonl", text_rows())


@pytest.fixture
def public_data():
    folder = Path(__file__).parents[2] / "shared/data"
    if not folder.is_dir():
        pytest.skip("the public data files are not beside the checkout")
    return folder
