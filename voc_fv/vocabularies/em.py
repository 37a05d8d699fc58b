"""The EM loop (Dempster, Laird and Rubin 1977), for any mixture with additive sufficient statistics."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

Seed = int | np.random.Generator


class Trainer[Model](Protocol):
    """The initialization and the EM iteration of one type of model, on one descriptor sample."""

    def initialize_model(self, component_count: int, rng: np.random.Generator) -> Model:
        """Return an initial model with at most `component_count` components, using `rng` for all random choices."""

    def run_iteration(self, model: Model, /) -> tuple[Model, float]:
        """Run one E step and one M step. Return the updated model and the mean log-likelihood under `model`."""


@dataclass(frozen=True)
class FitState[Model]:
    """The complete state of EM between two iterations, so that a run resumes exactly from a checkpoint."""

    model: Model
    log_likelihoods: tuple[float, ...] = ()  # for each iteration, the mean over the rows before its M step

    def has_converged(self, tol: float) -> bool:
        """Return whether the last two mean log-likelihoods differ by less than `tol`."""
        history = self.log_likelihoods
        return len(history) > 1 and abs(history[-1] - history[-2]) < tol


def iter_fit_states[Model](
    trainer: Trainer[Model], state: FitState[Model], max_iter: int, tol: float
) -> Iterator[FitState[Model]]:
    """Run EM with `trainer` from `state`, and yield the new state after each iteration.

    Stops when the mean log-likelihood changes by less than `tol`, or after `max_iter` iterations, including those
    already recorded in `state`.
    """
    while len(state.log_likelihoods) < max_iter and not state.has_converged(tol):
        model, log_likelihood = trainer.run_iteration(state.model)
        state = FitState(model, (*state.log_likelihoods, log_likelihood))
        yield state


def fit_model[Model](trainer: Trainer[Model], initial_model: Model, max_iter: int, tol: float) -> FitState[Model]:
    """Run EM with `trainer` from `initial_model`, and return the final state.

    Stops when the mean log-likelihood changes by less than `tol`, or after `max_iter` iterations.
    """
    states = iter_fit_states(trainer, FitState(initial_model), max_iter, tol)
    return deque(states, maxlen=1).pop()
