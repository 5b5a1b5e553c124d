"""Everything that passes between the harness, the two sides of a pair, and their adapters."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

STATUS_PREFIX = ".lockstep-status-"  # each process that trains has one such file in its folder
MAX_PARAMETERS = 200_000_000  # of one optimizer, and of all frozen ones; each is copied many times
SHIFT_IN_LAST_BITS = 32  # enough to break a tie, and too little to alter the course of training
ENDING_FILE = ".lockstep-ending"  # the supervisor writes it once a side's processes have ended


class CannotFollow(Exception):
    """The script does something that lockstep cannot compare. The message says what."""


# From the harness to both sides


@dataclass(frozen=True)
class Plan:
    """What a pair is to do."""

    limits: dict[str, float]  # the largest relative difference that counts as rounding
    max_updates: int | None = None
    # Hand the base's global generators to the head, and keep these env calls of the base, which
    # the head does not make, from using up random numbers.
    aligns_generators: bool = False
    base_only_call_sites: list[str] = field(default_factory=list)
    # The base's tensors whose gradient is nothing but rounding error.
    noisy_tensors: list[int] = field(default_factory=list)
    # For a control, in which the base runs against itself: move each of the head's weights by this
    # many times its last bit, and report which variables differ at this update.
    nudge: int = 0
    variables_update: int | None = None
    # For an experiment with part of the diff: stop at the first difference, and judge as if
    # something had already rounded differently.
    is_experiment: bool = False
    assumes_rounding: bool = False
    # For a second look at a difference: move both sides' weights a little at the first update, or
    # record a summary of the data behind each update.
    shifts_weights: bool = False
    describes_batches: bool = False


# From the base to the head


class Moment(NamedTuple):
    """A point in training, counted on the base."""

    update: int  # the one that is under way or comes next, from 1
    env_step: int


class Array(NamedTuple):
    """A NumPy array in a form that any version of NumPy can read, and that `==` compares."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


class NamedTensor(NamedTuple):
    """A buffer or a parameter, with the class of its module and its attribute name."""

    name: str
    values: Array
    epsilon: float  # of its dtype; 0 for integers


class Reset(NamedTuple):
    observation: list[Array]
    generators: tuple[Any, Any] | None  # their states before and after the call, if aligned


class EnvStep(NamedTuple):
    moment: Moment
    env: int  # the base numbers its envs in the order of first use
    step: int  # how many steps this env has taken before
    call_site: str
    reset: Reset | None  # the last one since this env's previous step
    actions: list[Array]
    results: list[list[Array]]  # observations, rewards, and one or two flags of episode ends
    generators: tuple[Any, Any] | None
    snapshot: list[NamedTensor] | None  # of untrained tensors, taken now and then


class Update(NamedTuple):
    """One step of one optimizer. Each array holds all its tensors, flattened and end to end."""

    moment: Moment
    optimizer: int
    tensors: tuple[int, ...]  # the base's number for each, the same in every optimizer
    sizes: tuple[int, ...]
    epsilons: tuple[float, ...]
    copies: int
    before: Array | None  # None if they are as this optimizer's last update left them
    loss: float | None
    gradient: Array
    after: Array
    generators: Any
    seeding: dict[str, tuple[int, int]]  # see `generators.Generators.seeding`
    snapshot: list[NamedTensor] | None
    awaits_answer: bool


class End(NamedTuple):
    """The base's script has ended."""

    snapshot: list[NamedTensor] | None = None  # of all tensors, trained or not
    seeding: dict[str, tuple[int, int]] | None = None


class Variables(NamedTuple):
    """The answer to `SHOW_VARIABLES`."""

    values: dict[str, Array]
    generator_digests: dict[str, int]


# From the head to the base, if that waits after an update

CONTINUE, SHOW_VARIABLES = "continue", "show variables"  # to stop the base, the head hangs up


# From each side to the harness


@dataclass(frozen=True)
class Difference:
    """A difference between the sides that rounding does not explain."""

    update: int
    env_step: int
    quantity: str
    size: float | None  # relative; None if the sides differ in how many there are
    doubt: str | None = None  # why it may not be the change's doing after all
    tensors: list[int] = field(default_factory=list)  # by the base's numbers, worst first
    tensor_names: list[str] = field(default_factory=list)
    follows_exact_agreement: bool = False
    detected_at: int | None = None  # the update by which it was certain; None for the end
    reached_lines: list[tuple[str, int]] = field(default_factory=list)  # changed ones, by then


@dataclass(frozen=True)
class TrailPoint:
    """The largest difference in each quantity, from this update to the next point's."""

    update: int
    env_step: int
    sizes: dict[str, float]


@dataclass(frozen=True)
class VariableComparison:
    """The script's variables that both sides have. A single number comes with its two values."""

    differing: dict[str, tuple[float, float] | None] = field(default_factory=dict)
    agreeing: list[str] = field(default_factory=list)
    may_differ_in_random_numbers: bool = True  # from the global generators


@dataclass(frozen=True)
class Measurements:
    """What the head has measured against the base, over the whole run."""

    updates: int
    env_steps: int
    is_exact: bool
    is_complete: bool  # the final checks have been made
    difference: Difference | None
    variables: VariableComparison
    trail: list[TrailPoint]
    spikes: int  # gradients that stood out, and were put down to rounding
    flipped_actions: int  # likewise
    noisy_tensors: list[int]  # whose summed gradient differs, on the tensor's own scale
    base_only_call_sites: list[str]
    has_one_sided_envs: bool
    may_hide_envs: bool  # inside compiled code, where the head cannot be given the base's actions


@dataclass
class Status:
    """What one process tells its supervisor. It exists from the first env call or update."""

    pid: int = field(default_factory=os.getpid)
    rank: int = 0
    ranks: int = 1
    backward_passes: int = 0  # the most that one update has accumulated
    ending: str | None = None  # "by itself" or "by lockstep", once it has begun to end
    waiting_since: float | None = None  # for the other side, by `time.time`
    was_stopped: bool = False  # by lockstep, so that its exit status means nothing
    obstacle: str | None = None  # why it cannot be followed
    measurements: Measurements | None = None

    def save(self, folder: str) -> None:
        draft = os.path.join(folder, f".draft-{os.getpid()}")
        with open(draft, "w") as file:
            file.write(json.dumps(asdict(self)))
        os.rename(draft, os.path.join(folder, f"{STATUS_PREFIX}{os.getpid()}"))


def saved_statuses(folder: str) -> list[dict[str, Any]]:
    """Return the fields of each `Status` that a side's processes have saved."""
    statuses = []
    for name in sorted(os.listdir(folder)):
        if name.startswith(STATUS_PREFIX):
            with open(os.path.join(folder, name)) as file:
                statuses.append(json.load(file))
    return statuses


# From an adapter to its side's session


class TensorGroup(NamedTuple):
    """The tensors that one optimizer updates."""

    optimizer: int
    tensors: tuple[int, ...]  # a number for each, the same in every optimizer that holds it
    sizes: tuple[int, ...]
    epsilons: tuple[float, ...]
    copies: int = 1  # of the model, that are trained at once under `vmap` or `pmap`


@dataclass
class OpenUpdate:
    """An update whose gradient is known, and that the optimizer has yet to apply."""

    group: TensorGroup
    before: Any  # the weights as one vector; an adapter may leave it None until the update ends
    gradient: Any
    loss: float | None = None
    session_state: Any = None


class Framework(Protocol):
    """What a session may ask of an adapter between two updates."""

    # Whether updates are reported from inside compiled code. They then come from any thread and
    # in any order that their data allows, and the script's variables are out of reach.
    is_compiled: bool

    def check_complete(self) -> None:
        """Raise `CannotFollow` if the script has ended with a gradient that was never applied."""

    def snapshot(self, with_trained: bool) -> list[NamedTensor]:
        """Return the buffers and the parameters that no optimizer has updated, or all of them."""

    def overwrite(self, position: int, values: Any) -> None:
        """Replace the tensor at this position of the latest snapshot."""

    def identity(self, position: int) -> int:
        """Return a number that stays the same for the tensor at this position."""

    def tensor_names(self, tensors: list[int]) -> list[str]:
        """Return names that the script's author would recognize."""
