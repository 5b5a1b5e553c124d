"""Made-up runs, as DataFrames and as event files."""

import numpy as np
import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from harness.base.metrics import Metric
from harness.base.runs import Curve, Run, Side
from harness.base.suite import Policy

METRIC = "charts/episodic_return"
RETURN = Metric(key="r")


def frame(levels, steps=20, ramp=5, first_seed=1):
    """Curves that climb to each seed's level. `levels` is a list, or a dict of them by env."""
    t = np.arange(1, steps + 1)
    return pd.concat(
        pd.DataFrame(
            {
                "env_id": env_id,
                "seed": seed,
                "step": 1000 * t,
                "value": level * np.minimum(1, t / ramp),
            }
        )
        for env_id, values in (levels if isinstance(levels, dict) else {"A": levels}).items()
        for seed, level in enumerate(values, first_seed)
    ).reset_index(drop=True)


def write_events(path, points, tag=METRIC, started=0.0, extra=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for position, (step, value) in enumerate(points):
            event = Event(step=step, wall_time=started + position)
            event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())
        for event in extra:
            writer.write(event.SerializeToString())
    return path


def side(levels, metrics=(RETURN,), shared_seeds=False, **keys):
    """Like `frame`, but ready for `judge`. `keys` are the suite's gate, guard and watch."""
    steps = np.array([1.0, 2.0, 3.0])
    runs = [
        Run(
            env_id,
            seed if shared_seeds else seed + 1000 * ord(env_id[-1]),
            {m.key: Curve(steps, level * steps / 3) for m in metrics},
        )
        for env_id, values in levels.items()
        for seed, level in enumerate(values)
    ]
    return Side("", runs, dict.fromkeys(levels, metrics), policy=Policy(**keys))


def spread(mean, deviation, seeds, shift=0):
    """Scores with exactly this mean and standard deviation. `shift` changes their order."""
    steps = np.roll(np.linspace(-1, 1, seeds), shift)
    return mean + deviation * steps / steps.std(ddof=1)
