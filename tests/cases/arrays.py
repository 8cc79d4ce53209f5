"""numpy inside a program: constant arrays, arrays that vary, shared memory and random draws."""

import collections
import functools
import io
import logging
import random

import numpy as np
import torch


def _run(f, *args):
    return [f(torch.randn(3, 4), *args) for _ in range(3)]


def _across(f, *changes):
    """Calls before and after each change."""
    seen = _run(f)
    for change in changes:
        change()
        seen += _run(f)
    return seen


def numpy_constants(wrap):
    """A numpy array and numpy scalars are computed with, and the array is edited."""
    mean = np.array([0.1, 0.2, 0.3, 0.4], dtype=np.float32)

    def program(x):
        scale = np.sqrt(np.prod(x.shape)) / np.linalg.norm(mean)
        return (
            (x - torch.from_numpy(mean)) * scale
            + torch.tensor(np.arange(4)[::-1].copy())
            + mean.max()
        )

    return _across(wrap(program), lambda: mean.__setitem__(0, 5))


def numpy_state_written(wrap):
    """The program counts in a numpy array; may run python"""
    counts = np.zeros(2)

    def program(x):
        counts[0] += 1
        return x * counts[0]

    f = wrap(program)
    return _run(f) + _run(f) + [counts]


def numpy_arrays_that_vary(wrap):
    """Arrays are passed in, drawn, and made from tensors."""

    def program(observation):
        x = torch.from_numpy(observation).float() + torch.Tensor(np.random.normal(0, 1, (3, 4)))
        values = x.numpy()
        return (
            x[np.random.permutation(3)],
            values.max(axis=0) * 2,
            bool(np.isnan(values).any()),
            values.shape,
        )

    f = wrap(program)
    return [f(np.random.rand(3, 4)) for _ in range(6)] + [f(np.full((3, 4), np.nan))]


def numpy_objects_written_in_python(wrap):
    """mgrid, r_ and ndindex get numbers that come from tensors, and a list that grows;
    may run python"""
    table, indices = [1.0], np.ndindex(9)
    programs = [
        lambda x: np.mgrid[0 : int((x > 0).sum()), 0:2],
        lambda x: np.r_[table, 1.0],
        lambda x: np.matrix(table).tolist(),
        lambda x: next(indices),
        lambda x: list(np.ndindex(int((x > 0).sum()))),
        lambda x: [item for _, item in np.ndenumerate(x.numpy())],
        lambda x: np.vectorize(lambda item: 2 * item)(x.numpy()),
    ]
    return [_across(wrap(program), lambda: table.append(2.0)) for program in programs]


def numpy_weights_from_a_target(wrap):
    """A loss fills, scales, takes apart and goes through arrays that it makes from a tensor."""

    def program(x):
        target, weights = np.array(x), np.ones((3, 4))
        weights[0] = 3
        weights[target > 0] = x.max().item()
        weights /= weights.sum()
        rows, columns = np.where(target > -9)
        sums = torch.Tensor([index + row.sum() for index, row in enumerate(target)])
        return np.abs(target).max() * np.exp(x) * torch.from_numpy(weights), x[rows, columns], sums

    return _run(wrap(program))


def numpy_write_shows_elsewhere(wrap):
    """A view, an iterator and a tensor each see a later write of a number that varies;
    may run python"""

    def program(x, make, alias, read):
        array = make(x)
        other = alias(array)
        array[0] = x.sum().item()
        return read(other)

    makers = lambda x: np.zeros(4), lambda x: x.numpy().sum(0)
    aliases = (lambda array: array[:2], np.copy), (iter, next), (torch.from_numpy, torch.clone)
    return [_run(wrap(program), make, *pair) for make in makers for pair in aliases]


def indices_shuffled(wrap):
    """A new list and a new array of indices are shuffled in place."""

    def program(x):
        rows, columns = list(range(3)), np.arange(4)
        random.shuffle(rows)
        np.random.shuffle(columns)
        return x[rows][:, columns], rows

    return _run(wrap(program)) + [random.random(), np.random.rand()]


def numpy_draws_from_what_then_changes(wrap):
    """The arguments of a draw are edited after it, or depend on the data."""

    def program(x):
        odds, centres = np.array([1.0, 0, 0]), np.zeros(4)
        drawn = np.random.choice(3, p=odds), np.random.normal(centres)
        odds[:], centres[:] = [0, 0, 1], 5
        kept = x[x > -0.5]
        return drawn, kept[np.random.choice(len(kept), 2)], kept[random.randint(0, len(kept) - 1)]

    return _run(wrap(program))


def generators_seeded_inside(wrap):
    """Python's and numpy's generators are drawn from, and seeded halfway."""

    def program(x):
        scale = random.choice([1, 2.5, 4]) * random.betavariate(2, 2) * np.random.rand()
        random.seed(1), np.random.seed(2)
        return x * scale, random.random(), np.random.permutation(4).tolist()

    f = wrap(program)
    return _run(f), random.random(), np.random.rand(), _run(f)


def numpy_schedule_on_the_left(wrap):
    """A numpy scalar that changes on each call comes before a tensor."""
    f = wrap(lambda x, step: (np.exp(-step) * x, np.float32(step) / (x + 9), np.int64(step) - x))
    return [f(torch.randn(3), step) for step in range(1, 6)]


def numpy_is_handed_tensors(wrap):
    """Functions and operators of numpy's read tensors that were never converted."""
    f = wrap(
        lambda x: (np.concatenate([x, x]), np.dot(x, x.T), np.percentile(x, 50), x * np.arange(4))
    )
    return _run(f)


def numpy_copies_a_tensor_in(wrap):
    """A tensor is written into an array, and another picks a view of one; may run python"""

    def copies(x):
        np.copyto(array := np.zeros((3, 4)), x)
        return array

    def picks(x):
        array = np.zeros((3, 2))
        row = array[x.argmax() % 2]
        array += 1
        return row * 1

    return _run(wrap(copies)), _run(wrap(picks)), _run(wrap(picks))


def numpy_scalars_and_indices(wrap):
    """Scalars that vary are converted and gathered into an array, and an array that varies indexes
    a constant.
    """

    def program(x):
        array = np.asarray(x.numpy())
        means = np.array([row.mean() for row in array])
        return (
            torch.from_numpy(means),
            np.int32(array.max() * 99).item(),
            np.eye(4)[array.argmax(1)],
            list(means),
        )

    return _run(wrap(program))


def tensor_on_a_new_array_written(wrap):
    """Each call starts from the array's own contents."""
    return _run(wrap(lambda x: torch.as_tensor(np.zeros(4, np.float32)).add_(x[0]) * 2))


def write_that_first_changes_nothing(wrap):
    """A tensor on an array's memory has zero added to it during the warm-up; may run python"""
    total = np.zeros(1, np.float32)
    f = wrap(lambda x: torch.from_numpy(total).add_(x).sum())
    return [f(torch.full((1,), step)) for step in (0.0, 0.0, 0.0, 1.0, 2.0)], total


def record_of_an_array(wrap):
    """A structured scalar is a view of its array; may run python"""
    table = np.zeros(2, [("scale", "f")])
    row = table[0]
    return _across(wrap(lambda x: x * float(row["scale"])), lambda: table["scale"].fill(3))


def numpy_fails_only_sometimes(wrap):
    """An index and a bound that come from the data are first out of range, and then not;
    may run python"""

    def attempt(function, x):
        try:
            return x + function(int(x))
        except (IndexError, ValueError):
            return x - 1

    functions = (lambda n: np.arange(3)[n], lambda n: np.random.randint(3 - n))
    programs = [wrap(functools.partial(attempt, function)) for function in functions]
    return [f(torch.tensor(n)) for f in programs for n in (5.0, 5.0, 2.0)]


def numpy_calls_back(wrap):
    """numpy's own Python calls a method, and goes through a sequence of the user's;
    may run python"""

    class Ramp(collections.UserList):
        def at(self, index):
            return index * self[0]

    ramp = Ramp([1.0, 2.0])
    programs = (lambda x: x + np.fromfunction(ramp.at, (4,))[1], lambda x: x + np.mean(ramp))
    return [_across(wrap(program), lambda: ramp.insert(0, len(ramp))) for program in programs]


def array_logged_and_then_written(wrap):
    """The message shows the array as it was."""
    logger, seen = logging.Logger("arrays"), io.StringIO()
    logger.addHandler(logging.StreamHandler(seen))

    def program(x):
        logger.warning("%s", counts := np.ones(2))
        counts += 1
        return x + 1

    return _run(wrap(program)), seen.getvalue()
