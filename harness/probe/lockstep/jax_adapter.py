"""The adapter for JAX: captures and replaces the gradients and weights that pass through optax.

Every optax optimizer is built with `chain`, and its updates are applied with `apply_updates`. Both
are wrapped, so that a callback passes their pytree to the host as one vector, and the compiled code
goes on with the vector that it gets back. That works under any of JAX's transformations.

The adapter is given the script's own `jax` module, because the probe never imports a framework.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from .jax_updates import MAX_OPEN_UPDATES, UNKNOWN_SITE, HostUpdates, Leaf, SharedAnswers, Structure

if TYPE_CHECKING:
    from collections.abc import Callable

    from .protocol import Framework, NamedTensor
    from .session import Session


OLDEST_JAX = (0, 7)
FOR_EACH_COPY = {"vmap_method": "broadcast_all"}  # one call, with a leading axis for each `vmap`


class JaxAdapter:
    is_compiled = True

    def __init__(self, jax: Any, start_session: Callable[[Framework], Session]) -> None:
        self.jax, self.start_session = jax, start_session
        self.session: Session | None = None
        self.host = HostUpdates()
        self.depth = 0  # of nested chains
        self.sites = itertools.count()
        # For each recent site, one array that it returned. `apply_updates` may be given the same.
        self.recent_results: dict[int, Any] = {}
        self.callbacks: dict[Any, Any] = {}  # the same object each time, or JAX would recompile

    # Getting into the script

    def install(self, optax: Any) -> None:
        """Replace the functions in every optax module that refers to them."""
        wrappers: dict[str, Callable[[Any], Any]] = {
            "chain": self._wrap_chain,
            "named_chain": self._wrap_chain,
            "apply_updates": self._wrap_apply_updates,
        }
        modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == "optax"]
        for name, wrap in wrappers.items():
            if original := getattr(optax, name, None):
                wrapped = functools.wraps(original)(wrap(original))
                for module in modules:
                    if vars(module).get(name) is original:
                        setattr(module, name, wrapped)
        FollowedChain.adapter = self
        # Otherwise the script could step its env while an update is still being compared, and the
        # callbacks' own transfers could wait for the computation that is waiting for them.
        self.jax.config.update("jax_cpu_enable_async_dispatch", False)

    def ensure_session(self) -> Session:
        if not self.session:
            self.session = self.start_session(self)
            if self.jax.__version_info__ < OLDEST_JAX:
                self.session.stop_script("it needs JAX {}.{} or later".format(*OLDEST_JAX))
        return self.session

    def _wrap_chain(self, chain: Callable[..., Any]) -> Callable[..., Any]:
        def followed_chain(*transformations: Any) -> Any:
            optimizer = chain(*transformations)
            followed = FollowedChain(optimizer.init, optimizer.update)
            return type(optimizer)(followed.init, followed.update)

        return followed_chain

    # While the script is traced, or runs eagerly

    def run_optimizer(
        self, update: Callable[..., Any], gradient: Any, *rest: Any, **options: Any
    ) -> Any:
        """Call a chain's `update`. Only the outermost chain has the script's own gradient."""
        if self.depth:
            return update(gradient, *rest, **options)
        site = next(self.sites) % 2**31
        gradient = self._exchange(self.host.begin, site, gradient)
        self.depth += 1
        try:
            result = update(gradient, *rest, **options)
        finally:
            self.depth -= 1
        self.recent_results[site] = next(iter(self.jax.tree_util.tree_leaves(result[0])), None)
        if len(self.recent_results) > MAX_OPEN_UPDATES:
            del self.recent_results[next(iter(self.recent_results))]
        return result

    def _wrap_apply_updates(self, apply_updates: Callable[..., Any]) -> Callable[..., Any]:
        def followed_apply_updates(params: Any, updates: Any) -> Any:
            after = apply_updates(params, updates)
            if self.depth:  # an optimizer that keeps a copy of the weights, such as an average
                return after
            first_leaf = next(iter(self.jax.tree_util.tree_leaves(updates)), None)
            sites = (site for site, leaf in self.recent_results.items() if leaf is first_leaf)
            site = next(sites, UNKNOWN_SITE)
            self.recent_results.pop(site, None)
            return self._exchange(self.host.end, site, after, params)

        return followed_apply_updates

    def _exchange(self, handler: Callable[..., Any], site: int, tree: Any, *others: Any) -> Any:
        """Pass the trees' floats to `handler` on the host. Return `tree` with its answer."""
        jax, session = self.jax, self.ensure_session()
        jnp = jax.numpy
        paths_and_values, tree_structure = jax.tree_util.tree_flatten_with_path(tree)
        values = [value for _, value in paths_and_values]
        dtypes = [jnp.result_type(value) for value in values]
        positions = [
            position
            for position, dtype in enumerate(dtypes)
            if jnp.issubdtype(dtype, jnp.floating) and jnp.size(values[position])
        ]
        if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
            session.stop_script("it has complex parameters")
        if not positions:
            return tree
        structure = Structure(
            tuple(
                Leaf(jax.tree_util.keystr(paths_and_values[p][0]), jnp.shape(values[p]))
                for p in positions
            ),
            tuple(float(jnp.finfo(dtypes[p]).eps) for p in positions),
        )
        vector_dtype = jnp.result_type(np.float32, *(dtypes[p] for p in positions))

        def as_vector(leaves: list[Any]) -> Any:
            return jnp.concatenate([jnp.ravel(leaves[p]).astype(vector_dtype) for p in positions])

        other_leaves = (tree_structure.flatten_up_to(other) for other in others)
        stacked = jnp.stack([as_vector(leaves) for leaves in (values, *other_leaves)])
        vector, start = self._callback(handler, structure)(np.int32(site), stacked), 0
        for position, leaf in zip(positions, structure.leaves):
            part = vector[start : (start := start + math.prod(leaf.shape))].reshape(leaf.shape)
            values[position] = part.astype(dtypes[position])
        return tree_structure.unflatten(values)

    def _callback(self, handler: Callable[..., Any], structure: Structure) -> Callable[..., Any]:
        """Return a JAX function from a stack of vectors to the replacement for the first."""
        if (handler, structure) in self.callbacks:
            return self.callbacks[handler, structure]
        jax, session = self.jax, self.ensure_session()

        answers = SharedAnswers()

        def answer(site: int, stacked: np.ndarray) -> np.ndarray:
            # Each enclosing `vmap` or `pmap` has added a leading axis, with one copy in each row.
            vectors = stacked.reshape(-1, *stacked.shape[-2:]).swapaxes(0, 1)
            result = session.guarded(handler, session, structure, site, *vectors)
            result = vectors[0] if result is None else result
            return result.reshape(stacked[..., 0, :].shape).astype(stacked.dtype, copy=False)

        def on_host(header: Any, stacked: Any) -> np.ndarray:
            site, device, devices = np.asarray(header).reshape(-1, 3)[0].tolist()
            with session.lock:
                if session.status.ending == "by lockstep":  # every device has to give up
                    sys.exit(0)
                return answers.get(site, device, devices, lambda: answer(site, np.asarray(stacked)))

        def write_answer(context: Any, result: Any, header: Any, stacked: Any) -> None:
            np.asarray(result)[...] = on_host(header, stacked)

        def call_host(header: Any, stacked: Any) -> Any:
            if not isinstance(stacked, jax.core.Tracer):
                return jax.numpy.asarray(on_host(header, stacked))
            result = jax.ShapeDtypeStruct(stacked[..., 0, :].shape, stacked.dtype)
            if jax.default_backend() != "cpu":
                return jax.pure_callback(on_host, result, header, stacked, **FOR_EACH_COPY)
            # This reads XLA's buffers in place, which costs a fraction of a `pure_callback`.
            module = importlib.import_module("jax.experimental.buffer_callback")
            return module.buffer_callback(write_answer, result, **FOR_EACH_COPY)(header, stacked)

        @jax.custom_jvp
        def exchange(site: Any, stacked: Any) -> Any:
            # Under `pmap`, each device passes the vectors of all, so that they make one update.
            if not (axes := tuple(jax.sharding.get_abstract_mesh().manual_axes)):
                return call_host(jax.numpy.array([site, 0, 1]), stacked)
            gathered, device = jax.lax.all_gather(stacked, axes), jax.lax.axis_index(axes)
            return call_host(jax.numpy.array([site, device, len(gathered)]), gathered)[device]

        # A meta-learner differentiates through its updates, which the exchange must not change.
        exchange.defjvp(lambda primals, tangents: (exchange(*primals), tangents[1][0]))
        self.callbacks[handler, structure] = exchange
        return exchange

    # The `Framework` protocol. Whatever is in no optimizer is out of reach inside compiled code.

    def check_complete(self) -> None:
        self.host.check_complete()

    def snapshot(self, with_trained: bool) -> list[NamedTensor]:
        return []

    def overwrite(self, position: int, values: Any) -> None:
        raise IndexError(position)

    def identity(self, position: int) -> int:
        raise IndexError(position)

    def tensor_names(self, tensors: list[int]) -> list[str]:
        return [self.host.tensor_names[tensor] for tensor in tensors]


class FollowedChain:
    """The two functions of a chain, in a class so that a script can still pickle its optimizer."""

    adapter: JaxAdapter | None = None

    def __init__(self, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        self.original_init, self.original_update = init, update

    def init(self, params: Any) -> Any:
        if self.adapter:
            self.adapter.ensure_session()
        return self.original_init(params)

    def update(self, updates: Any, state: Any, params: Any = None, **options: Any) -> Any:
        if not self.adapter:
            return self.original_update(updates, state, params, **options)
        return self.adapter.run_optimizer(self.original_update, updates, state, params, **options)
