"""A model file with a valid checksum and mutated contents is rejected, or gives valid outputs."""

import contextlib
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings

import thinrank as tr
from tests.helpers.corruption import NETWORK_PATHS, RATING_MODEL_PATHS, random_generators
from tests.helpers.ratings import generate_ratings, interrupt_at
from thinrank.cli.info import describe_network, describe_ratings
from thinrank.cli.output import warn_if_out_of_distribution
from thinrank.io.model_file import read_model_file, write_model_file

UNEXPECTED_VALUES = [
    None,
    True,
    -1,
    1.5,
    10**400,
    math.nan,
    "",
    "\ud800",
    "psd",
    "lsvt",
    [1],
    {"a": 1},
]
ARRAY_MUTATIONS = [
    lambda array: array[:0],
    lambda array: array[1:],
    lambda array: array[..., 1:],
    lambda array: array[None],
    lambda array: array[::-1],
    lambda array: array.astype(np.int8),
    lambda array: array.astype(np.uint64),
    lambda array: array * 1j,
    lambda array: array * np.nan,
    lambda array: array.astype(int) - 1,
    lambda array: array + array.dtype.type(100),
    lambda array: array.astype(float) * 1e300,
]


def iterate_keys(document):
    for key, value in document.items():
        yield document, key
        if isinstance(value, dict):
            yield from iterate_keys(value)


def write_mutated_file(source, target, random):
    """Delete or replace one value, under a valid checksum. Return whether outputs may change."""
    arrays, metadata = read_model_file(source)
    del metadata["complex"]
    container, key = random.choice([*iterate_keys(random.choice([arrays, metadata]))])
    if random.random() < 0.1:
        del container[key]
    elif container is arrays:
        with np.errstate(all="ignore"):
            array = arrays[key]
            arrays[key] = random.choice(ARRAY_MUTATIONS)(
                array.real if np.iscomplexobj(array) else array
            )
    else:
        container[key] = random.choice(UNEXPECTED_VALUES)
    write_model_file(target, arrays, metadata)
    return container is arrays or key in ("structure", "low", "high")


def check_network(model, source, may_differ):
    str(describe_network(model)).encode()
    if not may_differ:
        with np.load(source.with_suffix(".npz")) as stored:
            np.testing.assert_allclose(model(stored["measurements"]), stored["matrices"], atol=1e-8)
    matrices = np.ones((2, *model.operator.shape))
    # Finite weights of any magnitude are valid, so overflow is possible, but it must raise.
    with contextlib.suppress(*[tr.DivergenceError] * may_differ):
        estimates = model(model.operator(matrices))
        assert estimates.shape == matrices.shape
        assert np.isfinite(estimates).all()
    with contextlib.suppress(tr.DivergenceError, tr.InputError):  # The noise level may be invalid.
        score = model.evaluate(matrices)
        warn_if_out_of_distribution(model, "misfit", score.misfit, score.count)


def check_ratings(model, source, may_differ):
    f"{model.summary()} {describe_ratings(model)}".encode()
    if not may_differ:
        stored = pd.read_csv(source.with_suffix(".csv"), keep_default_na=False)
        predictions = model.predict(stored["user"], stored["item"])
        np.testing.assert_allclose(predictions, stored["prediction"], rtol=1e-5)
    assert np.isfinite(model.predict(model.users[:, None], model.items, return_std=True)).all()
    rating = model.predict(model.users[0], model.items[-1])  # A mutation can change the scale.
    for table in model.recommend(), model.recommend_for({model.items[-1]: rating}):
        assert np.isfinite(table["score"]).all()


MODEL_KINDS = pytest.mark.parametrize(
    ("paths", "check_model"),
    [(NETWORK_PATHS, check_network), (RATING_MODEL_PATHS, check_ratings)],
    ids=["networks", "ratings"],
)


@MODEL_KINDS
def test_rewritten_file_without_mutation_reproduces_stored_outputs(tmp_path, paths, check_model):
    assert paths
    for source in paths:
        arrays, metadata = read_model_file(source)
        del metadata["complex"]
        write_model_file(tmp_path / "model", arrays, metadata)
        check_model(tr.load(tmp_path / "model"), source, may_differ=False)


@MODEL_KINDS
def test_mutated_file_is_rejected_or_gives_valid_outputs(tmp_path, paths, check_model):
    outcomes = set()

    @settings(max_examples=150)
    @given(random_generators)
    def check_mutation(random):
        source = random.choice(paths)
        may_differ = write_mutated_file(source, tmp_path / "model", random)
        try:
            model = tr.load(tmp_path / "model")
        except tr.ModelFileError:
            outcomes.add("rejected")
            return
        check_model(model, source, may_differ)
        outcomes.add("loaded")

    check_mutation()
    assert outcomes == {"rejected", "loaded"}


def test_checkpoint_with_invalid_value_is_rejected(rng, tmp_path):
    table, path = generate_ratings(rng, (12, 9), 70)[0], tmp_path / "state"
    with pytest.raises(KeyboardInterrupt):
        tr.factorize(table, effort=0.05, checkpoint=path, progress=interrupt_at(1))
    arrays, metadata = read_model_file(path)
    states = [metadata["state"] | {"0.sweep_index": value} for value in (None, -1, 1.5, "2")]
    for changed in [
        *((arrays, metadata | {"state": state}) for state in states),
        ({name: array * np.nan for name, array in arrays.items()}, metadata),
    ]:
        write_model_file(path, *changed)
        with pytest.raises(tr.InputError, match="is corrupt"):
            tr.factorize(table, effort=0.05, checkpoint=path)
