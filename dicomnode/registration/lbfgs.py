"""L-BFGS for millions of single-precision unknowns. torch's own stops at once: its first step is lost in rounding."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

HISTORY = 6


def minimise(cost: Callable[[Tensor], tuple[float, Tensor]], at: Tensor, steps: int, longest: float) -> Tensor:
    """`cost` gives its value and gradient. No unknown changes by more than `longest` in one step."""
    value, gradient = cost(at)
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=HISTORY)
    for _ in range(steps):
        step = _direction(gradient.flatten(), history).view_as(at)
        if not (length := float(step.abs().max())):
            break
        step *= min(longest / length, 1.0) if history else 0.2 * longest / length
        for _ in range(5):
            new_value, new_gradient = cost(at + step)
            if new_value < value:
                break
            step /= 4
        else:
            if not history:
                break
            history.clear()
            continue
        change = (new_gradient - gradient).flatten()
        if (curvature := float(change @ step.flatten())) > 0:
            history.append((step.flatten(), change, curvature))
        at, value, gradient = at + step, new_value, new_gradient
    return at


def _direction(gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]]) -> Tensor:
    direction, shares = -gradient, []
    for step, change, curvature in reversed(history):
        shares.append(float(step @ direction) / curvature)
        direction.sub_(change, alpha=shares[-1])
    if history:
        _, change, curvature = history[-1]
        direction *= curvature / float(change @ change)
    for (step, change, curvature), share in zip(history, reversed(shares), strict=True):
        direction.add_(step, alpha=share - float(change @ direction) / curvature)
    return direction
