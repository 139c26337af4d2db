import os
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import thinrank as tr
from tests.helpers.planted import sample_low_rank
from thinrank.operators import Dense

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Tests compare standard error, which must not depend on how long a command takes.
os.environ["THINRANK_PROGRESS_DELAY"] = "inf"

# A shell ignores SIGINT in a background job, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_directory():
    directory = Path(os.environ.get("THINRANK_DATA", "../shared/data"))
    if not directory.is_dir():
        pytest.skip(f"the real data is not at {directory}; set THINRANK_DATA")
    return directory


@pytest.fixture(scope="session", params=["lsvt", "turbo"])
def model(request):
    """A briefly trained model for 6×8 matrices of rank 1."""
    examples = sample_low_rank(np.random.default_rng(1), 600, (6, 8), 1)
    return tr.train(Dense.random((6, 8), 36), examples, 3, request.param, steps=200)
