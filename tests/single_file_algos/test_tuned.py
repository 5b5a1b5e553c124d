"""The parts of `--compile` and `--bfloat16` that can be tested without CUDA."""

import contextlib
import gc
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmark.agreement import differences
from benchmark.gpu import WITH_PEAK
from single_file_algos import ppg, ppo
from single_file_algos.support import gpu
from single_file_algos.support.cli import ScriptError
from tests.single_file_algos.training import learning, train, weights_in

pytestmark = pytest.mark.slow

aten = torch.ops.aten
SMALL = dict(num_envs=2, num_steps=8, num_minibatches=2, cuda=False)


@pytest.fixture(params=[ppo, ppg], ids=["ppo", "ppg"])
def script(request):
    return request.param


class CpuGraph(TorchDispatchMode):
    """Imitates a CUDA graph on the CPU: replays the same kernels on the same memory."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.kernels, self.just_recorded = [], True

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        waits_for_the_host = (aten._local_scalar_dense, aten.nonzero, aten.lift_fresh)
        assert kernel.overloadpacket not in waits_for_the_host
        run = partial(kernel, *args, **kwargs or {})
        outputs = run()
        if kernel.namespace == "aten" and not kernel.is_view:
            self.kernels.append((run, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        if self.just_recorded:  # Unlike on CUDA, recording has already run the kernels once.
            self.just_recorded = False
            return
        CpuGraph.replays += 1
        for run, outputs in self.kernels:
            for old, new in zip(tree_leaves(outputs), tree_leaves(run()), strict=True):
                if old is not new:
                    old.data.copy_(new)


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Pixels-last-v0"])
def test_replaying_graphs_gives_the_same_run(script, env_id, monkeypatch):
    """With an annealed rate, minibatches of two sizes, and several of PPG's phases."""
    settings = SMALL | dict(total_timesteps=96, num_minibatches=3)
    passes = dict(e_policy=1, v_value=1, e_auxiliary=1, n_iteration=2, num_aux_rollouts=2)
    settings |= passes if script is ppg else dict(update_epochs=1)
    plain, curves = train(script, env_id, **settings)

    monkeypatch.setattr(gpu.Tuning, "capture", lambda _, function: gpu.Captured(function))
    monkeypatch.setattr(CpuGraph, "replays", 0)
    with mock.patch.multiple(
        torch.cuda,
        CUDAGraph=CpuGraph,
        graph=lambda graph, stream: graph,
        Stream=mock.Mock(),
        current_stream=mock.Mock(),
        stream=contextlib.nullcontext,
    ):
        replayed, replayed_curves = train(script, env_id, **settings)
    assert CpuGraph.replays > 6 * 8  # more than acting alone would make
    assert learning(replayed_curves) == learning(curves)
    torch.testing.assert_close(weights_in(replayed), weights_in(plain), atol=0, rtol=0)


def test_compiling_changes_only_rounding(script, monkeypatch):
    """Each function must be one graph. Generating C++ for a CNN would take a minute."""
    compiler = mock.Mock(wraps=partial(torch.compile, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr(torch, "compile", compiler)
    args = script.Args("Pixels-last-v0", **SMALL)
    distances = differences(script, args, compiled=dict(compile=True), other=dict(gamma=0.98))
    assert compiler.call_count == (5 if script is ppg else 2)
    assert max(distances["compiled"].values()) < 1e-4
    assert distances["other"]["update"] > 1e-2
    assert not torch.are_deterministic_algorithms_enabled()


def test_bfloat16_is_near_float32_and_saves_float32(script):
    args = script.Args("Pixels-last-v0", **SMALL)
    assert 1e-4 < differences(script, args, half=dict(bfloat16=True))["half"]["policy"] < 0.05
    folder, _ = train(script, "Pixels-last-v0", total_timesteps=1, bfloat16=True, **SMALL)
    assert {weight.dtype for weight in weights_in(folder).values()} == {torch.float32}


@pytest.mark.parametrize(("free_gib", "place"), [(80, "cuda"), (11, "cpu")])
def test_the_auxiliary_buffer_goes_to_a_gpu_that_has_room(free_gib, place, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * 2**30, None))
    monkeypatch.setattr(gpu, "require_memory", lambda *_: None)
    assert gpu.place_for("It", 6 * 2**30, torch.device("cuda"), "").type == place


def test_a_missing_triton_gets_advice():
    from torch._inductor.exc import TritonMissing

    tuning = gpu.Tuning(True, False, torch.device("cpu"))
    with pytest.raises(ScriptError, match=r"working triton.*drop --compile"), tuning:
        raise TritonMissing(None)


def test_an_earlier_seeds_graphs_are_freed_before_a_capture():
    graphs, alive_at_capture = weakref.WeakSet(), []

    def new_graph():
        graphs.add(graph := CpuGraph())
        return graph

    def capture(graph, stream):
        alive_at_capture.append(len(graphs))
        return graph

    cuda = dict(Stream=mock.Mock, current_stream=mock.Mock, stream=contextlib.nullcontext)
    gc.disable()
    try:
        with mock.patch.multiple(torch.cuda, CUDAGraph=new_graph, graph=capture, **cuda):
            for _ in range(2):
                captured = gpu.Captured(torch.neg)
                captured.owner = captured  # a cycle, as PPG's trainer has with its own method
                for _ in range(gpu.WARM_UP_CALLS + 1):
                    captured(torch.ones(1))
    finally:
        gc.enable()
    assert alive_at_capture == [1, 1]


def test_the_benchmark_reports_a_childs_own_peak_of_memory():
    """The parent has imported torch, while the child imports a tiny substitute for it."""
    Path("torch.py").write_text("class cuda:\n    max_memory_reserved = int")
    Path("script.py").write_text("data = b'x' * 2**25")
    subprocess.run([sys.executable, "-c", WITH_PEAK, "script.py"], check=True)
    assert 2**25 < int(Path("peak").read_text().split()[1]) < 2**26
