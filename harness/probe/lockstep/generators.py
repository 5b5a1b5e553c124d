"""The adapter for the global random generators of Python, NumPy and torch.

A refactor that draws one more random number shifts every later draw. Handing the base's states to
the head removes that shift. It would also hide a bug that reseeds a generator, so the calls that
seed one are recorded and compared.
"""

from __future__ import annotations

import sys

from ..imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    States = dict[str, Any]

SEEDING_FUNCTIONS = {
    "random": ("python", ("seed", "setstate")),
    "numpy.random": ("numpy", ("seed", "set_state")),
    "torch.random": ("torch", ("manual_seed", "seed", "set_rng_state")),
}
MAX_ORIGINS = 3  # extra draws can lead to the same state from a few others by coincidence
MAX_REMEMBERED_STATES = 100_000
# For each generator: how often it was seeded since the first update, and a digest of the result.
_seeding: dict[str, tuple[int, int]] = {}


def read_states() -> States:
    """Return the state of each generator that the script has loaded, in plain Python types."""
    states: States = {}
    if random := sys.modules.get("random"):
        states["python"] = random.getstate()
    if numpy_random := sys.modules.get("numpy.random"):
        name, keys, *rest = numpy_random.get_state()
        states["numpy"] = (name, keys.tobytes(), *rest)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.default_generator.get_state().numpy().tobytes()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
    return states


def write_state(generator: str, state: Any) -> None:
    if generator == "python":
        _unwrapped(sys.modules["random"].setstate)(state)
    elif generator == "numpy":
        keys = sys.modules["numpy"].frombuffer(state[1], "uint32")
        _unwrapped(sys.modules["numpy.random"].set_state)((state[0], keys, *state[2:]))
    else:
        torch = sys.modules["torch"]
        setter = (
            torch.cuda.set_rng_state if generator == "cuda" else torch.default_generator.set_state
        )
        setter(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def digest(state: Any) -> int:
    import zlib

    return zlib.crc32(state if isinstance(state, bytes) else repr(state).encode())


def state_digests() -> dict[str, int]:
    return {generator: digest(state) for generator, state in read_states().items()}


def record_seeding() -> None:
    """Wrap the functions that seed a global generator or set its state."""

    def on_import(module: Any) -> None:
        generator, names = SEEDING_FUNCTIONS[module.__name__]
        for name in names:
            setattr(module, name, _SeedingFunction(generator, getattr(module, name)))

    for module_name in SEEDING_FUNCTIONS:
        after_import(module_name, on_import)
    # `torch.manual_seed` is another reference to the function in `torch.random`.
    after_import(
        "torch",
        lambda torch: vars(torch).update(
            {name: getattr(torch.random, name) for name in SEEDING_FUNCTIONS["torch.random"][1]}
        ),
    )


class _SeedingFunction:
    def __init__(self, generator: str, function: Any) -> None:
        self.generator, self.__wrapped__ = generator, function
        self.__name__, self.__qualname__ = function.__name__, function.__name__
        self.__module__ = function.__module__ or generator

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result = self.__wrapped__(*arguments, **options)
        if not _is_called_by_torch():
            calls = _seeding.get(self.generator, (0, 0))[0]
            _seeding[self.generator] = calls + 1, digest(read_states()[self.generator])
        return result


def _is_called_by_torch() -> bool:
    """Return whether torch is restoring a state for itself, as it does around a recomputation.

    That changes nothing. But a script's own `fork_rng` can make it draw the same numbers for ever.
    """
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("torch.random", "contextlib"):
        frame = frame.f_back
    return "/torch/" in frame.f_code.co_filename


def _unwrapped(function: Any) -> Any:
    return function.__wrapped__ if isinstance(function, _SeedingFunction) else function


class Generators:
    """One side's generators, while they are kept aligned with the other side's."""

    def __init__(self) -> None:
        self.last_aligned: States = {}
        self.restore_point: States = {}
        self.has_marked_reset = False
        self.has_updated = False
        self.origins: dict[tuple[str, int], set[int]] = {}  # by generator and state reached

    def seeding(self) -> dict[str, tuple[int, int]]:
        """Return what is compared of the calls that seeded each generator.

        Before the first update only the result counts, since seeding twice there is harmless.
        """
        if not self.has_updated:
            self.has_updated = True
            _seeding.update({name: (0, result) for name, (_, result) in _seeding.items()})
        return dict(_seeding)

    def read(self) -> States:
        return read_states()

    def share(self) -> States:
        """Return the base's states, at a point where the head will adopt them."""
        self._note_alignment(read_states())
        return self.last_aligned

    def adopt(self, base_states: States) -> bool:
        """Take the base's states. Return False if the head has evidently reseeded a generator.

        That catches a reseeding through the generator object itself, which cannot be wrapped: the
        head then keeps arriving at one and the same state from different ones.
        """
        is_consistent = True
        for generator, own_state in read_states().items():
            if own_state == base_states.get(generator, own_state):
                continue
            if len(self.origins) < MAX_REMEMBERED_STATES:
                origins = self.origins.setdefault((generator, hash(own_state)), set())
                origins.add(hash(self.last_aligned.get(generator)))
                is_consistent &= len(origins) <= MAX_ORIGINS
            write_state(generator, base_states[generator])
        self._note_alignment(base_states)
        return is_consistent

    def _note_alignment(self, states: States) -> None:
        self.last_aligned = self.restore_point = states
        self.has_marked_reset = False

    def before_reset(self) -> None:
        """Remember the states, in case this reset starts an evaluation that only one side has."""
        if not self.has_marked_reset:
            self.restore_point, self.has_marked_reset = read_states(), True

    def undo_draws(self) -> None:
        """Give back the random numbers that were spent on an env that only this side has."""
        for generator, state in self.restore_point.items():
            write_state(generator, state)
