"""The checks that need no edited recording."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from harness.judging.audit.captures import RunCapture
from harness.judging.audit.results import Judgment, failed, not_applicable, passed, unknown
from harness.judging.ranks import find_drift
from harness.probe.audit.protocol import RESET
from harness.probe.audit.spaces import channel_axis

SAME_TRAINING = 1e-3  # of a gradient's norm; kernels on a GPU need not repeat exactly
# In a recorded image, nearly all neighbouring pixels of a channel are equal. If the channels are
# interleaved, at least half of them differ.
ROUGH_SHARE = 0.45


def train_alike(first: RunCapture, second: RunCapture, quantity: str = "gradient") -> bool:
    """Return whether two runs had the same gradients, or weights, in their first updates."""
    others = {update["number"]: update for update in second.all("update")}
    pairs = [(one, others[one["number"]]) for one in first.all("update") if one["number"] in others]
    return all(
        abs(a - b) <= SAME_TRAINING * one[quantity][0]
        for one, other in pairs
        for a, b in zip(one[quantity], other[quantity], strict=True)
    )


def broadcast_places(reference: RunCapture) -> list[str]:
    return list(
        dict.fromkeys(fact["where"] for fact in reference.all("broadcast") if fact["where"])
    )


def check_broadcast(
    reference: RunCapture, repaired: Mapping[str, RunCapture], repeats: bool
) -> Judgment:
    """`repaired` has a run for each place that broadcasts, in which that place does not.

    `repeats` is whether an unrepaired run has the same gradients as the reference.
    """
    repaired = repaired if repeats else {}
    sizes = {fact["where"]: fact["size"] for fact in reversed(reference.all("broadcast"))}
    for place, run in repaired.items():
        if run.all("update") and not train_alike(reference, run):
            return failed("broadcasts", place, size=sizes[place])
    untried = [place for place in sizes if place not in repaired or not repaired[place].updates]
    if untried:
        return Judgment("unknown", "broadcast-untried", {"size": sizes[untried[0]]}, untried[0])
    return passed("broadcast-harmless", count=len(sizes)) if sizes else passed("no-broadcast")


def check_image_layout(reference: RunCapture) -> Judgment:
    shapes = [tuple(shape) for env in reference.all("env") for shape in env["image_shapes"]]
    convolution = reference.first("convolution")
    if not reference.all("env"):
        return unknown("no-env")
    if not shapes or not convolution:
        return not_applicable("no-convolution" if shapes else "no-images")
    if len(set(shapes)) > 1:
        return unknown("several-images")
    env_shape, (channels, *sides) = shapes[0], convolution["shape"]
    values = {"env_shape": list(env_shape), "shape": convolution["shape"]}
    if len(env_shape) > 2:
        if (axis := channel_axis(env_shape)) is None:
            return unknown("ambiguous-image", **values)
        env_sides = env_shape[-2:] if axis == -3 else env_shape[-3:-1]
        is_side_a_channel = any(channels % side == 0 for side in env_sides)
        if is_side_a_channel and env_shape[axis] in sides and sorted(sides) != sorted(env_sides):
            return failed("channels-misplaced", convolution["where"], **values)
    if reference.image is None:
        return passed("channels-right", **values)
    image = reference.image.reshape(convolution["shape"])
    contrast = 0.01 * np.ptp(image)
    roughness = max(np.mean(np.abs(np.diff(image, axis=axis)) > contrast) for axis in (1, 2))
    # Bands that are a few pixels wide are rough in any layout.
    if roughness > ROUGH_SHARE and min(sides) >= 8:
        is_same_size = image.size % math.prod(env_shape) == 0
        if is_same_size and _is_interleaved(image, env_shape):
            return failed("pixels-scrambled", convolution["where"], **values)
        return unknown("image-unrecognized", **values)
    return passed("channels-right", **values)


def _is_interleaved(image: np.ndarray, env_shape: tuple[int, ...]) -> bool:
    """Return whether the image is smooth again once it is reshaped back, without a transpose."""
    if len(env_shape) < 3:
        return False
    frames = image.reshape(-1, *env_shape[-3:])
    axes = (1, 2) if channel_axis(env_shape) == -1 else (2, 3)
    contrast = 0.01 * np.ptp(image)
    return all(np.mean(np.abs(np.diff(frames, axis=a)) > contrast) < ROUGH_SHARE for a in axes)


def check_optimizer(reference: RunCapture) -> Judgment:
    orphans = reference.first("orphans")
    if orphans.get("shapes"):
        size = sum(map(math.prod, orphans["shapes"]))
        return failed("not-optimized", orphans["where"], size=size, shapes=orphans["shapes"])
    steps_by_optimizer = defaultdict(list)
    for step in reference.all("optimizer-step"):
        steps_by_optimizer[step["optimizer"]].append(step)
    judged = [steps for steps in steps_by_optimizer.values() if len(steps) >= 3]
    for steps in judged:
        if all(step["is_stale"] for step in steps[1:]):
            return failed("never-cleared", steps[0]["where"], count=len(steps))
        if all(step["is_empty"] for step in steps):
            return failed("cleared-too-early", steps[0]["where"], count=len(steps))
    is_seen = judged and reference.passes
    return passed("optimizers-sound", count=len(judged)) if is_seen else unknown("few-updates")


def check_seeding(
    run: RunCapture,
    repeat: RunCapture,
    other_seed: RunCapture | None,
    training_envs: Collection[str],
) -> Judgment:
    """The runs are on the real env. `training_envs` leaves out those that only evaluate."""
    if not all(each.all("update") for each in filter(None, (run, repeat, other_seed))):
        return unknown("few-updates")
    if not train_alike(run, repeat, "weights"):
        return failed("seed-does-not-repeat", cause="the initial weights")
    if not train_alike(run, repeat):
        names = [name for name in training_envs or run.envs if name in run.envs]
        starts_differ = any(_starts(run, name)[:1] != _starts(repeat, name)[:1] for name in names)
        cause = "the envs' first observations" if starts_differ else "the first gradients"
        return failed("seed-does-not-repeat", cause=cause)
    if other_seed and train_alike(run, other_seed) and train_alike(run, other_seed, "weights"):
        return failed("seeds-are-alike")
    for one, other in itertools.combinations(sorted(training_envs), 2):
        starts = [_starts(run, name) for name in (one, other)]
        shared = min(map(len, starts))
        # Envs with a fixed start, or with few of them, may well start alike.
        everywhere = [s for r in filter(None, (run, other_seed)) for s in _starts(r, one)]
        is_random = len(set(everywhere)) == len(everywhere) > 1
        if is_random and shared and starts[0][:shared] == starts[1][:shared]:
            return failed("envs-are-copies", count=len(training_envs))
    return passed("seeded" if other_seed else "repeats")


def _starts(run: RunCapture, env_name: str) -> list[int]:
    """Return a checksum of the first observation of each episode that took a step."""
    log = run.envs.get(env_name)
    if log is None:
        return []
    is_reset = log["event"] == RESET
    return log["checksum"][:-1][is_reset[:-1] & ~is_reset[1:]].tolist()


def check_ranks(reference: RunCapture) -> Judgment:
    ranks = reference.first("update").get("ranks", 1)
    if ranks == 1:
        return not_applicable("one-rank")
    if sharding := reference.first("sharding"):
        return unknown("sharded", **sharding)
    logs: Sequence = [lines for lines in reference.rank_logs if len(lines) > 1]
    if not logs:
        return unknown("few-updates")
    for drift in find_drift(logs):
        reason = "normalizers-drift" if drift.normalizer else "weights-drift"
        return failed(reason, ranks=ranks, update=drift.update, name=drift.normalizer)
    return passed("ranks-agree", ranks=ranks, count=len(logs))
