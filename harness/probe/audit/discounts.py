"""Reads the discount of the agent, and of each object that normalizes rewards."""

from __future__ import annotations

import gc
import re
import sys
from typing import Any

import numpy as np

from .places import calling_frames
from .protocol import Capture

DISCOUNT = re.compile(r"_?(gamma|discount|discount_factor|discount_rate|discounting)", re.I)
NORMALIZER_CLASS = re.compile(r"norm|scal|filter|standardi", re.I)
RUNNING_RETURN = re.compile(
    r"_?(returns?|rets?|R|rewems|\w*(discounted|accumulated|running)_re\w+)"
)


def attributes_of(instance: Any) -> dict[str, Any]:
    """Return an object's attributes, or a mapping's items, without running any of its code."""
    if type(instance) is dict:
        attributes = instance
    elif issubclass(type(instance), (type, type(sys))):
        return {}
    else:
        try:
            attributes = dict(object.__getattribute__(instance, "__dict__"))
            attributes.update(attributes.get("_buffers", {}))
        except (AttributeError, TypeError, ValueError):
            return {}
    return {name: value for name, value in attributes.items() if type(name) is str}


def _numbers(value: Any) -> np.ndarray | None:
    torch: Any = sys.modules.get("torch")
    if torch and issubclass(type(value), torch.Tensor) and not value.is_meta:
        return value.detach().double().cpu().numpy()
    is_numeric = issubclass(type(value), (float, np.floating, np.ndarray))
    return np.asarray(value) if is_numeric and np.asarray(value).dtype.kind == "f" else None


def _discounts_in(attributes: dict[str, Any]) -> list[float]:
    values = (_numbers(value) for name, value in attributes.items() if DISCOUNT.fullmatch(name))
    return [v.item() for v in values if v is not None and v.size == 1 and 0 < v.item() <= 1]


def _is_reward_normalizer(instance: Any) -> bool:
    names = attributes_of(instance)
    has_normalizer_name = any(NORMALIZER_CLASS.search(c.__name__) for c in type(instance).__mro__)
    return has_normalizer_name and any(map(RUNNING_RETURN.fullmatch, names))


def find_reward_normalizers() -> list[Any]:
    """Return the objects that keep a discounted return in order to scale rewards by it."""
    objects = gc.get_objects()
    classes = {c for c in set(map(type, objects)) if NORMALIZER_CLASS.search(c.__name__)}
    normalizers = (o for o in objects if type(o) in classes and _is_reward_normalizer(o))
    return [n for n in normalizers if attributes_of(n).get("norm_reward", True)]  # SB3's switch


def _running_returns(attributes: dict[str, Any]) -> dict[str, np.ndarray]:
    values = {n: _numbers(v) for n, v in attributes.items() if RUNNING_RETURN.fullmatch(n)}
    return {name: v.ravel() for name, v in values.items() if v is not None and v.any()}


def report_normalizers(capture: Capture, normalizers: list[Any]) -> None:
    """Report the discount that each normalizer in use says it has."""
    for normalizer in normalizers:
        attributes = attributes_of(normalizer)
        for discount in _discounts_in(attributes) if _running_returns(attributes) else ():
            capture.add_fact("normalizer", name=type(normalizer).__name__, discount=discount)


def report_running_returns(capture: Capture, normalizers: list[Any]) -> None:
    """Report the normalizers' returns, and variables like them, which show their discount."""
    counts = capture.observation_counts()
    owners: list[tuple[str | None, dict[str, Any]]] = [
        (type(n).__name__, attributes_of(n)) for n in normalizers
    ]
    owners += [(None, attributes_of(dict(frame.f_locals))) for frame in calling_frames()]
    for owner, attributes in owners:
        for name, values in _running_returns(attributes).items():
            if len(values) <= len(counts):
                capture.add_fact(
                    "running-return", owner=owner, name=name, values=values.tolist(), counts=counts
                )


def report_agent_discounts(capture: Capture) -> None:
    """Report the discounts that the code nearest to the current optimizer step can see."""
    torch: Any = sys.modules["torch"]
    frames = calling_frames()
    scopes = [*(dict(frame.f_locals) for frame in frames), *(frame.f_globals for frame in frames)]
    for scope in scopes:
        discounts = _discounts_in(attributes_of(scope))
        for value in list(scope.values()):
            is_schedule = issubclass(type(value), torch.optim.lr_scheduler.LRScheduler)
            if not is_schedule and not _is_reward_normalizer(value):
                discounts += _discounts_in(attributes_of(value))
        if discounts:
            capture.add_fact("agent-discounts", discounts=sorted(set(discounts)))
            return
