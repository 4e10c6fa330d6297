"""The seam between the conformance suite and the kinds of group that it runs on.

Each module here is a back end, which `pytest --ranks NAME` selects. It defines

    @contextlib.contextmanager
    def start(devices) -> Iterator[Ranks]

which makes one rank for each of the pytest process's `devices`. A back end whose ranks are other
processes takes only their number and platform. It is entered once for each size, and lasts for the
whole session. It may call `pytest.skip`.
"""

import abc

import jax
import numpy as np


class Ranks(abc.ABC):
    size: int
    kind: str  # "mesh" or "communicator"

    @abc.abstractmethod
    def attempt(self, function, inputs, *, x64=False):
        """Runs `function(group, *inputs[rank])` under `jax.jit` on every rank.

        `function` is a callable that cloudpickle can carry, or a list with one for each rank,
        whose results then have the same shapes. A callable that is given again must not be traced
        again. `inputs[rank]` is a tuple of pytrees of NumPy arrays, of the same shapes on all
        ranks. `x64` says whether to enable 64-bit types.

        Returns, for each rank, the result as a pytree of NumPy arrays, or the `CollectiveError`
        that the rank got, at trace time or at run time. Any other exception is raised. After an
        error that leaves a group usable, the next call must use that same group.
        """

    def run(self, function, *arguments, x64=False):
        """As `attempt`, but `arguments[i][rank]` is a rank's i-th argument, and errors raise."""
        outcomes = self.attempt(function, self._by_rank(arguments), x64=x64)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def fail(self, kind, function, *arguments):
        """As `run`, but every rank must get the same error, of class `kind`. Returns it."""
        outcomes = self.attempt(function, self._by_rank(arguments))
        assert [type(outcome) for outcome in outcomes] == [kind] * self.size, outcomes
        assert len({tuple(error.ranks) for error in outcomes}) == 1, outcomes
        return outcomes[0]

    def _by_rank(self, arguments):
        return [
            jax.tree.map(np.asarray, tuple(argument[rank] for argument in arguments))
            for rank in range(self.size)
        ]
