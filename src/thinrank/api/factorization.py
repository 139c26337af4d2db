"""Argument validation and solver dispatch for `factorize`."""

__lazy_modules__ = [
    "thinrank.io.tabular.parquet",
    "thinrank.io.tabular.rating_sources",
    "thinrank.ratings",
    "thinrank.ratings.checkpoint",
    "thinrank.ratings.contents",
    "thinrank.ratings.model",
    "thinrank.ratings.solvers",
]

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from thinrank.core.checks import check_choice, check_count, check_positive, create_generator
from thinrank.core.errors import InputError
from thinrank.core.progress import FitProgress, check_progress
from thinrank.core.release import VERSION
from thinrank.core.threads import serial_blas
from thinrank.io.tabular.parquet import is_parquet
from thinrank.io.tabular.rating_sources import (
    RatingOptions,
    check_rating_path,
    is_dask_frame,
    read_interactions,
)
from thinrank.ratings import preprocessing
from thinrank.ratings.checkpoint import Checkpoint
from thinrank.ratings.contents import FitRecord, ModelContents
from thinrank.ratings.model import RatingsModel
from thinrank.ratings.solvers import baseline, gibbs, sgd

_MAX_RANK, _MAX_EFFORT = 512, 1000


def factorize(
    ratings: Any,
    method: str = "bayes",
    rank: int | None = None,
    seed: int = 0,
    *,
    effort: float | None = None,
    learning_rate: float | None = None,
    penalty: float | None = None,
    user: Any = None,
    item: Any = None,
    rating: Any = None,
    time: Any = None,
    layout: str | None = None,
    missing: Any = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    header: int | None = None,
    sheet: str | None = None,
    client: Any = None,
    checkpoint: str | Path | None = None,
    progress: Callable[[FitProgress], None] | None = None,
) -> RatingsModel:
    """Fit a model that predicts ratings and recommends items.

    Parameters
    ----------
    ratings : pandas or Dask DataFrame, SciPy sparse matrix, or path
        Rows of user, item, rating and perhaps time, or a matrix of users by items. A path names
        delimited text, Excel, Parquet, or the Netflix Prize's file or directory. Missing ratings
        are skipped. Of a pair's duplicate ratings the latest is kept, or else the last row.
    method : {"bayes", "sane"}
        Bayesian probabilistic matrix factorization by Gibbs sampling, which is more accurate, or
        stochastic gradient descent, which is faster.
    rank : int, optional
        The number of factors, at most 512. By default it is chosen from the number of ratings.
        "bayes" adds two biases, and drops the factors that the data does not support.
    seed : int
        Seeds the initialization, the sampling and the shuffling.
    effort : float, optional
        For "bayes": a multiplier on the running time, 1 by default. Higher is more accurate.
    learning_rate : float, optional
        For "sane": train one factor at a time at this fixed rate. Not on a cluster.
    penalty : float, optional
        For "sane": a fixed L2 penalty, for ratings mapped onto 1 to 5. By default it is
        proportional to the held-out RMSE.
    user, item, rating, time : column name or position, optional
        By default they are detected by name, or taken in this order. `time=False` ignores times.
    layout : {"long", "wide"}, optional
        Whether a table has a row for each rating, or is a matrix of users by items. By default it
        is inferred, and an ambiguous table is refused.
    missing, decimal, dayfirst, header, sheet : optional
        As in `read_table`. `missing` applies to the ratings.
    client : distributed.Client or False, optional
        The cluster that reads, holds and sweeps the ratings. By default a Dask DataFrame or a
        directory of Parquet files uses the current client, if there is one. False fits locally.
    checkpoint : path, optional
        A file for the solver's state. The same call resumes from it, locally or on any
        cluster, and gives the same model.
    progress : callable, optional
        Called with a `FitProgress` after each pass over the ratings.

    Returns
    -------
    RatingsModel
        The fitted model.

    Raises
    ------
    InputError
        If an argument, the ratings or the checkpoint is invalid.
    DivergenceError
        Only if `learning_rate` is too large.
    ClusterError
        If the cluster lacks this release of thinrank, or keeps losing its workers.
    """
    check_choice(method, "method", ["bayes", "sane"])
    check_progress(progress)
    rng = create_generator(seed, method)
    rank = None if rank is None else check_count(rank, "rank", maximum=_MAX_RANK)
    inapplicable = (
        {"effort": effort}
        if method == "sane"
        else {"learning_rate": learning_rate, "penalty": penalty}
    )
    for name, value in inapplicable.items():
        if value is not None:
            raise InputError(f"{name}={value} does not apply to method {method!r}; omit it.")
    effort = 1.0 if effort is None else check_positive(effort, "effort")
    if effort > _MAX_EFFORT:
        raise InputError(f"effort must be at most {_MAX_EFFORT}, not {effort:g}.")
    penalty = None if penalty is None else check_positive(penalty, "penalty", allow_zero=True)
    rate = None if learning_rate is None else check_positive(learning_rate, "learning_rate")
    options = RatingOptions.from_arguments(
        layout,
        user=user,
        item=item,
        rating=rating,
        time=time,
        missing=missing,
        decimal=decimal,
        dayfirst=dayfirst,
        header=header,
        sheet=sheet,
    )
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise InputError(f"checkpoint must be a path, not {checkpoint!r}.")
    if isinstance(ratings, str | os.PathLike):
        check_source_path(Path(ratings), checkpoint)
    checkpointer = Checkpoint(checkpoint)
    checkpointer.register_settings(
        release=VERSION,
        method=method,
        rank=rank,
        seed=int(seed),
        effort=effort,
        learning_rate=rate,
        penalty=penalty,
    )
    if (client := _select_client(ratings, client)) is None:
        matrix = preprocessing.build_rating_matrix(
            read_interactions(ratings, options, with_ratings=True)
        )
    elif rate is None:
        from thinrank.distributed.reading import distribute_ratings

        matrix = distribute_ratings(client, ratings, options)
    else:
        raise InputError("learning_rate is for one machine; omit it, or fit without a cluster.")
    if checkpoint is not None:
        checkpointer.register_settings(ratings=matrix.compute_checksum())

    def report_progress(step: int, total: int | None, error: float) -> None:
        if progress:
            progress(FitProgress(step, total, error * matrix.scale))

    with serial_blas, np.errstate(all="ignore"):  # The solvers check for overflow.
        biases = baseline.fit_biases(matrix)
        if method == "bayes":
            rank = rank or gibbs.select_rank(matrix, effort)
            parameters, pass_count = gibbs.fit_bpmf(
                matrix, biases, rank, effort, rng, report_progress, checkpointer
            )
        else:
            initial = sgd.initialize_factors(matrix, rank or sgd.select_rank(matrix), rng)
            parameters, pass_count = (
                sgd.fit_jointly(matrix, initial, penalty, rng, report_progress, checkpointer)
                if rate is None
                else sgd.fit_sequentially(
                    matrix, initial, rate, penalty, rng, report_progress, checkpointer
                )
            )
    record = FitRecord(
        method,
        int(seed),
        pass_count,
        matrix.low,
        matrix.high,
        matrix.skipped_count,
        matrix.duplicate_count,
        matrix.column_names,
    )
    return RatingsModel(
        ModelContents(
            record,
            matrix.users,
            matrix.items,
            matrix.indptr,
            matrix.gather_indices(),
            parameters,
            biases,
            matrix.notes,
        )
    )


def check_source_path(ratings: Path, output_path: str | Path | None) -> None:
    """Check that `ratings` exists, and that a later fit would not read `output_path` as ratings."""
    check_rating_path(ratings)
    if output_path is not None and Path(output_path).resolve().is_relative_to(ratings.resolve()):
        raise InputError(f"{output_path} is inside the input {ratings}; put it elsewhere.")


def _select_client(source: Any, client: Any) -> Any:
    """Return the Dask client for the fit, or None to fit locally."""
    if client is False:
        return None
    dask = sys.modules.get("distributed")  # A client can exist only if it is imported.
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if client is None:
        if dask and (is_dask_frame(source) or (path and path.is_dir() and is_parquet(path))):
            with contextlib.suppress(ValueError):  # There is no default client.
                return dask.default_client()
        return None
    if not (dask and isinstance(client, dask.Client)):
        raise InputError(f"client must be a distributed.Client or False, not {client!r}.")
    if not (is_dask_frame(source) or (path and is_parquet(path))):
        raise InputError(
            f"A cluster reads a Dask DataFrame or Parquet files, not {path or type(source)}."
        )
    return client
