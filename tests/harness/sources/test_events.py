"""TensorBoard event files."""

from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_tensor_proto

from harness import UserError
from harness.sources.logs import read_logs
from tests.harness.made_up import METRIC, write_events
from tests.harness.sources.files import EVENTS, read, side, written


def test_events_keep_every_point_and_only_numbers():
    text, tensor = Event(step=1), Event(step=7)
    text.summary.value.add(tag="notes", tensor=make_tensor_proto("words"))
    tensor.summary.value.add(tag="tf2", tensor=make_tensor_proto(2.5))
    points = [(step // 2, step) for step in range(12_000)]
    curves = read_logs([write_events(Path(EVENTS), points, extra=[text, tensor])], None)
    assert set(curves) == {METRIC, "tf2"}
    assert np.array_equal(np.transpose(curves[METRIC]), points)
    assert np.array(curves["tf2"]).tolist() == [[7], [2.5]]


@pytest.mark.parametrize("seed", range(20))
def test_events_in_any_mixture_of_forms_read_as_they_were_written(seed, monkeypatch):
    monkeypatch.setattr("harness.sources.formats.events.BATCH_BYTES", 300)
    rng = np.random.default_rng(seed)
    tag = rng.choice([METRIC, "r", "(é$)\n" * 40])
    steps = np.sort([0, -1, *(2 ** rng.uniform(0, 53, 200)).astype(int)])
    values = rng.choice([0, np.nan, -np.inf, *rng.normal(size=20)], len(steps)).astype("f4")
    events = []
    for step, value in zip(steps.tolist(), values, strict=True):
        event = Event(step=step, wall_time=rng.uniform(0, 2e9) * (rng.random() > 0.02))
        form = rng.choice(["lone", "shared", "tensor"], p=[0.9, 0.05, 0.05])
        content = {"tensor": make_tensor_proto(value)} if form == "tensor" else {}
        event.summary.value.add(tag=tag, **content or {"simple_value": value})
        other = event if form == "shared" else Event(step=step, wall_time=1)
        other.summary.value.add(tag=f"{tag}_mean", simple_value=7)
        events += [event] if form == "shared" else [event, other]
    path = write_events(Path(EVENTS), [], extra=events)
    for wanted in ([tag, tag], None):
        np.testing.assert_array_equal(read_logs([path], wanted)[tag], [steps, values])


def test_a_cut_off_event_file_gives_what_it_has_and_damage_is_named():
    path = write_events(Path(EVENTS), [(step, 1) for step in range(1, 11)])
    data = path.read_bytes()
    frame = len(data) // 10
    for cut in range(1, frame + 1):
        assert len(read_logs([written(path, data[:-cut])], None)[METRIC].steps) == 9
    assert len(read_logs([written(path, data + bytes(99))], None)[METRIC].steps) == 10
    for position in (*range(frame), *range(4 * frame, 5 * frame)):
        damaged = data[:position] + bytes([data[position] ^ 0x40]) + data[position + 1 :]
        with pytest.raises(UserError, match=rf"{EVENTS} is damaged at byte"):
            read_logs([written(path, damaged)], None)


def test_another_scalar_can_be_the_step_of_events():
    clock = [Event(step=step) for step in (1, 3)]
    for event in clock:
        event.summary.value.add(tag="frames", simple_value=100 * event.step)
    write_events(Path("logs/1", EVENTS), [(1, 7), (2, 8), (3, 9)], extra=clock)
    assert read("logs", step_key="frames") == {("env", 1): [[100, 200, 300], [7, 8, 9]]}
    with pytest.raises(UserError, match="no 'frame' to use as the step"):
        read("logs", step_key="frame")


def test_tensors_of_any_kind_fail_nothing():
    import torch
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("logs/seed1") as writer:
        for step in (100, 200):
            writer.add_scalar(METRIC, step / 100, step)
        writer.add_scalar("new_style", 2.5, 1, new_style=True)
        writer.add_tensor("half", torch.tensor(-1.5, dtype=torch.bfloat16), 1)
        writer.add_tensor("matrix", torch.ones(2, 2), 1)
        writer.add_histogram("weights", torch.ones(3), 1)
        writer.add_scalars(METRIC, {"best": 9}, 100)
        writer.add_hparams({"lr": 0.1}, {METRIC: 50})
    curves = side("logs").runs[0].series(None)
    values = {key: curve.values.tolist() for key, curve in curves.items()}
    assert values == {METRIC: [1, 2], "new_style": [2.5], "half": [-1.5]}


def test_cleanrls_table_of_hyperparameters_gives_the_settings_and_the_namespace():
    table = "|param|value|\n|-|-|\n|env_id|mine/Hop-v0|\n|seed|4|\n|gamma|0.99|"
    text = Event()
    text.summary.value.add(tag="hyperparameters/text_summary", tensor=make_tensor_proto([table]))
    write_events(Path("runs/mine/Hop-v0__ppo__4__1700000000", EVENTS), [(1, 2)], extra=[text])
    (run,) = side("runs").runs
    assert (run.case, run.seed) == ("mine/Hop-v0", 4)
    assert run.facts["flags"] == {"env_id": "mine/Hop-v0", "gamma": "0.99"}
