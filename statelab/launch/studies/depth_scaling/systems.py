"""The paper's simulated systems. Each gives arrays [trials, steps]."""

import numpy as np

LINKS = 3
MOMENTUM = 0.9
FOLLOWED = 20  # the first added nodes, whose degrees are the observable


def logistic() -> np.ndarray:
    sizes, rate, capacity = [1.0], 0.2, 1000
    for _ in range(499):
        sizes.append(sizes[-1] * (1 + rate * (1 - sizes[-1] / capacity)))
    return np.array([sizes])


def rosenbrock(starts: np.ndarray, steps: int, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """The loss (1 − x)² + 100(y − x²)² and the speed, under momentum from `starts` [2, trials]."""
    place, velocity, record = starts, np.zeros_like(starts), []
    for _ in range(steps):
        x, y = place
        gradient = np.array([2 * (x - 1) - 400 * x * (y - x**2), 200 * (y - x**2)])
        velocity = MOMENTUM * velocity - rate * gradient
        record.append([(1 - x) ** 2 + 100 * (y - x**2) ** 2, np.hypot(*velocity)])
        place = place + velocity
    losses, speeds = np.transpose(record, (1, 2, 0))
    return losses, speeds


def kuramoto(
    rng: np.random.Generator, trials: int, size: int, steps: int, dt: float, coupling: float = 2.5
) -> np.ndarray:
    """The order parameter of `size` oscillators, by Euler steps."""
    frequencies = np.clip(0.3 * rng.standard_cauchy((trials, size)), -2, 2)
    phases, orders = rng.uniform(0, 2 * np.pi, (trials, size)), []
    for _ in range(steps):
        points = np.exp(1j * phases)
        field = points.mean(axis=1, keepdims=True)
        orders.append(abs(field[:, 0]))
        phases += dt * (frequencies + coupling * (field * points.conj()).imag)
    return np.transpose(orders)


def attachment(
    rng: np.random.Generator, nodes: int, exponent: float = 0.7
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One network, in which a new node links to others in proportion to degree^exponent.

    It gives the followed nodes' degrees after each addition (0 before their birth) and, for each
    degree, the links won and the links that nodes of that degree would win if all were equal.
    """
    degrees, won, fair = np.zeros(nodes, int), np.zeros(nodes), np.zeros(nodes)
    degrees[: LINKS + 1] = LINKS  # a complete graph to begin with
    weights, history = np.arange(nodes) ** exponent, []
    for new in range(LINKS + 1, nodes):
        present = degrees[:new]
        # The winners of an exponential race are a weighted sample without replacement.
        chosen = np.argpartition(rng.standard_exponential(new) / weights[present], LINKS)[:LINKS]
        np.add.at(won, present[chosen], 1)
        fair += np.bincount(present, minlength=nodes) * (LINKS / new)
        degrees[chosen] += 1
        degrees[new] = LINKS
        history.append(degrees[LINKS + 1 :][:FOLLOWED].copy())
    return np.transpose(history), won, fair
