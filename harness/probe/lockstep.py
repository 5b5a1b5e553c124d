"""Keeps a script in step with its other version. docs/lockstep.md has the method.

The base tells each env step and each update. The head compares them with its own, and is then
given the base's actions, gradient and weights, so that no difference can grow.
"""

from __future__ import annotations

import _thread
import atexit
import marshal
import os
import sys
import time

from .values import (
    Weights,
    compare_variables,
    largest_gap,
    leaves_of,
    rebuilt,
    scripts_variables,
    size_of,
    target_parameters,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from .values import Leaf

ENV_CLASSES = {
    "gymnasium.core": "Env",
    "gymnasium.vector.vector_env": "VectorEnv",
    "gym.core": "Env",
    "gym3.env": "Env",
    "envpool.python.envpool": "EnvPoolMixin",
    "stable_baselines3.common.vec_env.base_vec_env": "VecEnv",
}
ENV_METHODS = ("step", "step_async", "send", "act", "reset")
ANSWERS = ("observations", "rewards", "episode ends", "episode ends")
GO_ON, SHOW_VARIABLES, SHOW_TARGETS, STOP = b".", b"?", b"t", b"!"
MAX_PARAMETERS = 200_000_000  # of one optimizer; each side holds five more copies of them
LONGEST_BATCH = 32  # of env steps that the base sends at once
# Rounding can flip a ReLU, a clip or an argmax. So one gradient in twenty may stand out while the
# loss agrees, and one discrete action in a thousand.
SPIKE_RATE, SPIKES_IN_A_ROW, FLIP_RATE = 0.05, 4, 0.001
EXACT_UPDATES = 3  # after so many, a difference is not put down to rounding
UPDATES_AFTERWARDS, SECONDS_AFTERWARDS = 30, 2  # for the figure
TRAIL_POINTS = 256
UPDATES_BETWEEN_TARGETS = 4

plan: dict[str, Any] = {}
side: Side | None = None  # from the script's first optimizer on


class CannotFollow(Exception):
    pass


def leave(name: str, content: Any = None) -> None:
    """A file for the supervisor, in this side's folder."""
    path = os.path.join(plan["folder"], name)
    with open(f"{path}.{os.getpid()}", "wb") as file:
        marshal.dump(content, file, 4)
    os.rename(file.name, path)


def end_script() -> NoReturn:
    """As `sys.exit` does, so that its logs are flushed. The supervisor sees to the rest."""
    if side:
        side.is_over = True
    leave(".stopped")
    raise SystemExit(0)


def give_up(reason: str) -> NoReturn:
    leave(".gave-up", reason)
    end_script()


class Side:
    def __init__(self, torch: Any, incoming: str, outgoing: str) -> None:
        import fcntl
        import weakref

        def pipe(name: str, flags: int, mode: str) -> Any:
            descriptor = os.open(os.path.join(plan["channel"], name), flags | os.O_NONBLOCK)
            os.set_blocking(descriptor, True)
            return open(descriptor, mode, 0 if mode == "wb" else 2**16)

        self.torch, self.owner = torch, (os.getpid(), _thread.get_ident())
        self.incoming = pipe(incoming, os.O_RDONLY, "rb")
        self.outgoing = pipe(outgoing, os.O_WRONLY, "wb")
        try:  # noqa: SIM105 - Linux's F_SETPIPE_SZ, which only saves time
            fcntl.fcntl(self.outgoing, 1031, 2**20)
        except OSError:
            pass
        self.weights: Any = weakref.WeakKeyDictionary()  # by optimizer
        self.targets: Weights | None = None  # of networks that no optimizer trains
        self.loss: Any = None  # the sum of those since the last update
        self.is_over = self.is_in_env = False
        self.depth = 0  # of optimizers that wrap others
        self.waiting_since: float | None = None
        # A hook that torch.compile traced would run once, and not at each call.
        self.safely = torch.compiler.disable(self._safely)

    def _safely(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """A fault here is never reported as the script's."""
        if self.is_over:
            return None
        try:
            if self.owner != (os.getpid(), _thread.get_ident()):
                raise CannotFollow("several processes or threads train")
            with sys.modules["numpy"].errstate(all="ignore"):
                return method(*arguments)
        except BrokenPipeError:  # the other side is over, and will be asked why
            end_script()
        except CannotFollow as reason:
            give_up(str(reason))
        except Exception as error:
            give_up(f"it met what it cannot compare ({type(error).__name__}: {error})")

    def write(self, data: bytes) -> None:
        self.waiting_since, rest = time.monotonic(), memoryview(data)
        while rest:
            rest = rest[self.outgoing.write(rest) :]
        self.waiting_since = None

    def read(self, size: int) -> bytes:
        self.waiting_since = time.monotonic()
        data = self.incoming.read(size)
        self.waiting_since = None
        return data

    def watch_for_hang(self) -> None:
        while not self.is_over:
            time.sleep(plan["patience"] / 20)
            if time.monotonic() - (self.waiting_since or time.monotonic()) > plan["patience"]:
                leave(".waited")

    def on_backward(self, loss: Any) -> None:
        if isinstance(loss, self.torch.Tensor) and loss.numel() == 1:
            self.loss = loss.detach() if self.loss is None else self.loss + loss.detach()

    def before_step(self, optimizer: Any) -> None:
        self.depth += 1
        if self.depth > 1:
            return
        cuda = self.torch.cuda
        if cuda.is_initialized() and cuda.is_current_stream_capturing():
            raise CannotFollow("a CUDA graph hides the optimizer's steps")
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        weights = self.weights.get(optimizer)
        if not weights or not weights.are_of(parameters):
            if sum(p.numel() for p in parameters) > MAX_PARAMETERS:
                raise CannotFollow(f"an optimizer has over {MAX_PARAMETERS:,} parameters")
            weights = self.weights[optimizer] = Weights(parameters)
        loss, self.loss = None if self.loss is None else float(self.loss), None
        self.begin_update(weights, loss)

    def after_step(self, optimizer: Any) -> None:
        self.depth -= 1
        if not self.depth:
            self.end_update(self.weights[optimizer])

    def find_targets(self) -> None:
        found = target_parameters()
        if 0 < sum(p.numel() for p in found) <= MAX_PARAMETERS:
            self.targets = Weights(found)

    def begin_update(self, weights: Weights, loss: float | None) -> None:
        raise NotImplementedError

    def end_update(self, weights: Weights) -> None:
        raise NotImplementedError

    def before_env(self, actions: Any) -> Any:
        """Returns the actions that the env is to get."""
        raise NotImplementedError

    def after_env(self, answer: Any) -> None:
        raise NotImplementedError

    def at_exit(self) -> None:
        raise NotImplementedError


def answered(answer: Any) -> list[list[Leaf]]:
    """Without the infos, which hold clocks."""
    return [leaves_of(part) for part in answer[:-1][:4]] if type(answer) is tuple else []


class Base(Side):
    """Runs as it would alone, but waits at each update, where its variables may be asked for."""

    def __init__(self, torch: Any) -> None:
        super().__init__(torch, "to-base", "to-head")
        self.unsent: list[bytes] = []
        self.steps_since_update = 0

    def send(self, *message: Any, at_once: bool = True) -> None:
        data = marshal.dumps(message, 2)
        self.unsent += [len(data).to_bytes(8, "little"), data]
        if at_once or len(data) > 2**14:
            self.write(b"".join(self.unsent))
            self.unsent = []

    def before_env(self, actions: Any) -> Any:
        self.actions = leaves_of(actions)
        return actions

    def after_env(self, answer: Any) -> None:
        at_once = self.steps_since_update % LONGEST_BATCH == 0
        self.send("env", self.actions, answered(answer), at_once=at_once)
        self.steps_since_update += 1

    def begin_update(self, weights: Weights, loss: float | None) -> None:
        before, sizes = weights.values(), weights.sizes if weights.last is None else None
        moved = None if before == weights.last else before
        self.update = weights.dtype, sizes, moved, loss, weights.gradient()

    def end_update(self, weights: Weights) -> None:
        weights.last, self.steps_since_update = weights.values(), 0
        self.send("update", *self.update, weights.last)
        while (reply := self.read(1)) != GO_ON:
            if reply == SHOW_VARIABLES:
                self.send("variables", scripts_variables())
            elif reply == SHOW_TARGETS:
                self.send_targets()
            else:
                end_script()

    def send_targets(self) -> None:
        if not self.targets:
            self.find_targets()
        ours = self.targets
        self.send("targets", *((ours.dtype, ours.sizes, ours.values()) if ours else ()))

    def at_exit(self) -> None:
        self.send("end")


class Head(Side):
    def __init__(self, torch: Any) -> None:
        super().__init__(torch, "to-head", "to-base")
        self.limits: dict[str, float] = plan["limits"]
        self.next: Any = None  # the base's, read but not yet reached
        self.updates = self.env_steps = self.exact_updates = self.flips = 0
        self.reached_early = 0  # so many changed lines ran for the first updates
        self.is_exact = True
        self.sizes: dict[str, float] = {}  # the largest of each quantity since the last update
        self.trail: list[tuple[int, int, dict[str, float]]] = []  # those, by update and env step
        self.updates_a_point = 1
        self.difference: dict[str, Any] | None = None  # the first
        self.found_at = 0.0
        self.spikes, self.first_spike = 0.0, self.place("gradient", 0)
        self.largest_answer_gap = 0.0
        self.has_sought_targets = False
        self.has_flipped = self.was_acting = False  # in the latest rollout

    def peek(self) -> Any:
        if self.next is None:
            size = int.from_bytes(self.read(8), "little")
            data = self.read(size)
            self.next = marshal.loads(data) if data and len(data) == size else ("end",)
        return self.next

    def take(self) -> Any:
        message, self.next = self.peek(), None
        return message[1:]

    # What differs

    def place(self, quantity: str, size: float | None) -> dict[str, Any]:
        return dict(update=self.updates + 1, env_step=self.env_steps, quantity=quantity, size=size)

    def differs(self, place: dict[str, Any], doubt: str | None = None) -> None:
        if not self.difference:
            if self.has_flipped:
                doubt = "rounding may have flipped an action, and the script kept its own"
            self.difference = {**place, "doubt": doubt, "was_exact": self.was_exact()}
            self.difference["reached"] = list(plan["reached"])
            self.difference["reached_late"] = plan["reached"][self.reached_early :]
            self.found_at = time.monotonic()
            self.save()

    def was_exact(self) -> bool:
        """Up to the update that is under way."""
        return self.exact_updates == self.updates >= EXACT_UPDATES

    def measure(self, quantity: str, size: float) -> bool:
        """Whether that is more than rounding."""
        self.is_exact = False
        self.sizes[quantity] = max(self.sizes.get(quantity, 0), size)
        return size > self.limits[quantity]

    def check(self, quantity: str, size: float) -> None:
        if self.measure(quantity, size):
            self.differs(self.place(quantity, size))

    def save(self) -> None:
        facts = ("updates", "env_steps", "is_exact", "difference", "trail")
        leave(".findings", {name: getattr(self, name) for name in facts})

    def conclude(self) -> None:
        if self.spikes and self.spikes >= self.updates / 2:  # too short a run for the usual count
            self.differs(self.first_spike)
        self.save()
        leave(".concluded")

    # Envs

    def before_env(self, actions: Any) -> Any:
        self.answer = None
        if self.peek()[0] != "env":
            self.differs(self.place("number of env steps", None))
            if self.peek()[0] == "end":
                self.conclude()
                end_script()
            return actions
        theirs, self.answer = self.take()
        self.has_flipped &= self.was_acting
        self.was_acting = True
        ours = leaves_of(actions)
        rows = (self.answer[1] if len(self.answer) > 1 else theirs)[0][1]
        self.env_steps += rows[0] if rows else 1
        if ours == theirs:
            return actions
        gap, flips = largest_gap(theirs, ours)
        if gap is None:
            self.differs(self.place("actions", None))
            return actions
        self.flips += flips
        could_flip = self.exact_updates < self.updates and self.flips <= FLIP_RATE * self.env_steps
        if flips and could_flip:
            self.has_flipped = True
        else:
            self.has_flipped &= not flips
            self.check("actions", gap)
        # In place, so that the script's buffer gets them too, unless they are evidence.
        return rebuilt(actions, iter(theirs), in_place=not self.difference)

    def after_env(self, answer: Any) -> None:
        ours = answered(answer)
        for quantity, old, new in zip(ANSWERS, self.answer or (), ours):  # noqa: B905
            if old == new:
                continue
            gap, _ = largest_gap(old, new)
            if gap is None or self.measure(quantity, gap):
                has_grown = gap is not None and gap < 30 * self.largest_answer_gap
                doubt = "the env's own state has drifted from a difference the size of rounding"
                self.differs(self.place(quantity, gap), doubt if has_grown else None)
            elif quantity == "observations":
                self.largest_answer_gap = max(self.largest_answer_gap, gap)

    # Updates

    def begin_update(self, weights: Weights, loss: float | None) -> None:
        self.was_acting = False
        while self.peek()[0] == "env":
            self.differs(self.place("number of env steps", None))
            self.take()
        if self.peek()[0] == "end":
            self.differs(self.place("number of updates", None))
            self.conclude()
            end_script()
        dtype, sizes, moved, their_loss, gradient, after = self.take()
        old = weights.reader(dtype)
        if len(old(after)) != sum(weights.sizes):
            self.differs(self.place("number of parameters", None))
            self.explain()
            self.stop()
        if sizes and not weights.arrange_as(sizes, old(moved), old(gradient)):
            raise CannotFollow("the sides divide their parameters into different tensors")

        before = weights.values()
        self.theirs, self.before = (moved or weights.last or before, after, old), before
        if before != self.theirs[0]:
            quantity = "weights" if self.updates else "initial weights"
            self.check(quantity, size_of(old(self.theirs[0]), weights.read(before)))
        loss_differs = False
        if loss != their_loss and loss is not None and their_loss is not None:
            loss_differs = self.measure("loss", weights.loss_gap(their_loss, loss))
        size = 0.0
        if (ours := weights.gradient()) != gradient:
            size = weights.gradient_gap(old(gradient), weights.read(ours))
            self.measure("gradient", size)
            weights.set_gradient(old(gradient))
        self.judge_gradient(size, loss_differs)

    def judge_gradient(self, size: float, loss_differs: bool) -> None:
        """The loss alone proves nothing: its terms may cancel, or differ by a constant."""
        if size <= self.limits["gradient"]:
            self.spikes = max(0, self.spikes - SPIKE_RATE)
            return
        if loss_differs:
            self.differs(self.place("loss", self.sizes["loss"]))
        if not self.spikes:
            self.first_spike = self.place("gradient", size)
        self.spikes += 1
        if self.spikes >= SPIKES_IN_A_ROW or self.was_exact():
            self.differs(self.first_spike)

    def end_update(self, weights: Weights) -> None:
        their_before, their_after, old = self.theirs
        after = weights.values()
        if after != their_after:
            theirs = old(their_before), old(their_after)
            update, drift = weights.update_gaps(*theirs, *map(weights.read, (self.before, after)))
            self.check("update", update)
            self.check("drift", drift)
        if after != their_after or plan["nudges"]:
            weights.set_values(old(their_after), plan["nudges"])
        weights.last = their_after

        self.updates += 1
        self.exact_updates += self.is_exact
        if self.updates <= EXACT_UPDATES:
            self.reached_early = len(plan["reached"])
        self.add_to_trail()
        if is_enough := self.updates == plan["updates"]:
            self.conclude()
        if self.difference:
            self.explain()
            is_enough |= self.updates >= self.difference["update"] + UPDATES_AFTERWARDS
            is_enough |= time.monotonic() > self.found_at + SECONDS_AFTERWARDS
        if is_enough:
            self.stop()
        if not (self.is_exact or self.difference or self.updates % UPDATES_BETWEEN_TARGETS):
            self.align_targets()
        self.write(GO_ON)

    def align_targets(self) -> None:
        """Polyak averaging adds up its own rounding, until that looks like a change."""
        if is_first := not self.has_sought_targets:
            self.has_sought_targets = True
            self.find_targets()
        if not self.targets:
            return
        self.write(SHOW_TARGETS)
        if not (theirs := self.take() if self.peek()[0] == "targets" else ()):
            self.targets = None
            return
        dtype, sizes, data = theirs
        values = self.targets.reader(dtype)(data)
        if is_first and not self.targets.arrange_as(sizes, values, 0 * values):
            self.targets = None
        else:
            self.targets.undo_rounding(values)

    def add_to_trail(self) -> None:
        """When it is full, each point comes to stand for twice as many updates."""
        if (self.updates - 1) % self.updates_a_point == 0:
            self.trail.append((self.updates, self.env_steps, {}))
        merge(self.trail[-1][2], self.sizes)
        self.sizes = {}
        if len(self.trail) == 2 * TRAIL_POINTS and self.updates % self.updates_a_point == 0:
            for index in range(0, len(self.trail), 2):
                merge(self.trail[index][2], self.trail[index + 1][2])
            self.trail, self.updates_a_point = self.trail[::2], 2 * self.updates_a_point

    def explain(self) -> None:
        """At the first update after a difference, while both sides stand at the same line."""
        if self.difference and "differing" not in self.difference:
            self.write(SHOW_VARIABLES)
            ours = scripts_variables()
            theirs = self.take()[0] if self.peek()[0] == "variables" else {}
            self.difference.update(compare_variables(theirs, ours))

    def stop(self) -> NoReturn:
        self.conclude()
        self.write(STOP)
        end_script()

    def at_exit(self) -> None:
        if (kind := self.peek()[0]) != "end":
            self.differs(self.place(f"number of {'env step' if kind == 'env' else kind}s", None))
        self.conclude()


def merge(largest: dict[str, float], sizes: dict[str, float]) -> None:
    for quantity, size in sizes.items():
        largest[quantity] = max(largest.get(quantity, 0), size)


# Getting into the script


def engage() -> None:
    """The script has made an optimizer."""
    global side
    torch = sys.modules["torch"]
    if int(os.environ.get("WORLD_SIZE") or 1) > 1 or (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        give_up("several ranks train")
    if not hasattr(torch, "_foreach_copy_") or "numpy" not in sys.modules:
        give_up("it needs torch 2.1 or later, and NumPy")
    try:
        os.mkdir(os.path.join(plan["folder"], ".engaged"))
        ours = side = (Head if plan["role"] == "head" else Base)(torch)
    except FileExistsError:
        give_up("several processes train")
    except OSError:  # the other side is over
        end_script()

    def backward(tensors: Any, *arguments: Any, **options: Any) -> Any:
        ours.safely(ours.on_backward, tensors)
        return torchs_backward(tensors, *arguments, **options)

    def at_exit() -> None:
        if os.getpid() == ours.owner[0] and not ours.is_over:
            ours.is_over = True
            try:  # noqa: SIM105
                ours.at_exit()
            except BrokenPipeError:
                pass

    def exit_at_once(status: int) -> NoReturn:
        at_exit()
        pythons_exit(status)

    torchs_backward, pythons_exit = torch.autograd.backward, os._exit
    torch.autograd.backward, os._exit = torch.compiler.disable(backward), exit_at_once
    atexit.register(at_exit)
    hooks = sys.modules["torch.optim.optimizer"]
    hooks.register_optimizer_step_pre_hook(lambda o, *_: ours.safely(ours.before_step, o))
    hooks.register_optimizer_step_post_hook(lambda o, *_: ours.safely(ours.after_step, o))
    if plan["patience"]:
        _thread.start_new_thread(ours.watch_for_hang, ())


def watch_optimizers(module: Any) -> None:
    import functools

    initialize = module.Optimizer.__init__

    @functools.wraps(initialize)
    def watched(*arguments: Any, **options: Any) -> None:
        initialize(*arguments, **options)
        if not side:
            engage()

    module.Optimizer.__init__ = watched


def call_env(method: Callable[..., Any], env: Any, arguments: Any, options: Any) -> Any:
    assert side
    side.is_in_env = True
    try:
        if method.__name__ == "reset" or not (arguments or options):
            return method(env, *arguments, **options)
        if arguments:
            arguments = (side.safely(side.before_env, arguments[0]), *arguments[1:])
        else:
            name = next(iter(options))
            options[name] = side.safely(side.before_env, options[name])
        answer = method(env, *arguments, **options)
        side.safely(side.after_env, answer)
        return answer
    finally:
        side.is_in_env = False


def watch_envs(root: Any) -> None:
    """Of this class, and of all that derive from it, now or later."""
    import functools

    def watched(method: Any) -> Any:
        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **options: Any) -> Any:
            # Only the outermost call counts, so wrappers and an env's own workers are left alone.
            if not side or side.is_in_env or side.is_over or os.getpid() != side.owner[0]:
                return method(self, *arguments, **options)
            return call_env(method, self, arguments, options)

        call.is_in_lockstep = True  # type: ignore[attr-defined]
        return call

    def watch(kind: Any) -> None:
        for name in (name for name in ENV_METHODS if hasattr(root, name)):
            method = getattr(kind, name)
            if type(method) is type(watch) and not hasattr(method, "is_in_lockstep"):
                setattr(kind, name, watched(method))
        for subclass in type.__subclasses__(kind):
            watch(subclass)

    def on_subclass(kind: Any, **options: Any) -> None:
        super(root, kind).__init_subclass__(**options)
        watch(kind)

    watch(root)
    root.__init_subclass__ = classmethod(on_subclass)


class ImportWatcher:
    """Imports nothing itself: it waits for the script to."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch.optim.optimizer" and name not in ENV_CLASSES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)

        def run_and_watch(module: Any) -> None:
            run(module)
            if name not in ENV_CLASSES:
                watch_optimizers(module)
            elif hasattr(module, ENV_CLASSES[name]):
                watch_envs(getattr(module, ENV_CLASSES[name]))

        if spec:
            run, spec.loader.exec_module = spec.loader.exec_module, run_and_watch
        return spec


def install(settings: dict[str, Any], reached: list[tuple[str, int]]) -> None:
    """`reached` grows as the script first runs each changed line."""
    plan.update(settings, reached=reached)
    sys.meta_path.insert(0, ImportWatcher())
