"""Caffe's learning rate policies. Each gives the factor on base_lr, from the solver's fields."""

import math
from ctypes import c_float


def float32(value: float) -> float:
    """Rounding where Caffe does shows in the learning rate that is logged."""
    return c_float(value).value


def step_policy(iteration: int, gamma: float, stepsize: int) -> float:
    return gamma ** (iteration // stepsize)


def multistep_policy(current_step: int, gamma: float) -> float:
    """`current_step` counts the milestones that have been passed."""
    return gamma**current_step


def exp_policy(iteration: int, gamma: float) -> float:
    return gamma**iteration


def inv_policy(iteration: int, gamma: float, power: float) -> float:
    return float(float32(1 + float32(gamma * float32(iteration))) ** -power)


def poly_policy(iteration: int, power: float, max_iter: int) -> float:
    done = float32(float32(iteration) / float32(max_iter)) if iteration < max_iter else 1
    return float(float32(1 - done) ** power)


def sigmoid_policy(iteration: int, gamma: float, stepsize: int) -> float:
    exponent = float32(-gamma * float32(iteration - stepsize))
    return 1 / (1 + math.exp(min(exponent, 700)))
