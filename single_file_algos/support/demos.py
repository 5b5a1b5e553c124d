"""Read and write demonstrations: imitation's npz, a plain npz, or a Hugging Face folder.

Nothing is unpickled, and images are neither copied nor transposed here.
"""

import hashlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from .cli import ScriptError, missing_extra
from .machine import require_memory
from .spaces import WHOLE, choices, first_choice, parts_of, to_indices

LAYOUT = "It needs the arrays `obs` and `actions`, with a row for each step: see docs/imitation.md."


@dataclass
class Demonstrations:
    obs: dict[str, np.ndarray]  # By Dict key. May include each episode's final observation.
    rows: np.ndarray  # [N]: the row of `obs` at which each action was taken
    actions: np.ndarray  # [N, ...]. Discrete actions are zero-based indices.

    def __len__(self) -> int:
        return len(self.actions)

    def take(self, steps: np.ndarray) -> tuple[Any, np.ndarray]:
        """Return the observations (an array or a dict of arrays) and actions at these steps."""
        obs = {key: array[self.rows[steps]] for key, array in self.obs.items()}
        return obs.get(WHOLE, obs), self.actions[steps]

    def digest(self) -> str:
        hasher = hashlib.sha256()
        for array in (*(self.obs[key] for key in sorted(self.obs)), self.rows, self.actions):
            hasher.update(np.ascontiguousarray(array).data)
        return hasher.hexdigest()[:16]


def load_demos(path: Path | None, observations: gym.Space, actions: gym.Space) -> Demonstrations:
    """Load demonstrations, and raise ScriptError if they do not fit the env's spaces."""
    if path is None or not path.exists():
        cause = f"There is no file {path}." if path else "--demos PATH is needed."
        raise ScriptError(f"{cause} Record demonstrations with: python -m single_file_algos.record")
    demos = _read_dataset(path, observations) if path.is_dir() else _read_npz(path)
    if not len(demos):
        raise ScriptError(f"{path} holds no steps. Record it again.")
    _check_observations(demos, observations, path)
    demos.actions = _checked_actions(demos.actions, actions, path)
    return demos


def save_demos(path: Path, episodes: list[dict[str, Any]]) -> None:
    """Write episodes as an npz file in imitation's layout.

    Each episode has the lists `obs`, `acts` and `rews`, and the flag `terminal`.
    """
    frames = [obs for episode in episodes for obs in episode["obs"]]
    if isinstance(frames[0], dict):
        arrays = {f"obs.{key}": np.array([obs[key] for obs in frames]) for key in frames[0]}
    else:
        arrays = {"obs": np.array(frames)}
    for name in ("acts", "rews"):
        arrays[name] = np.concatenate([episode[name] for episode in episodes])
    arrays["indices"] = np.cumsum([len(episode["acts"]) for episode in episodes])[:-1]
    arrays["terminal"] = np.array([episode["terminal"] for episode in episodes])
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    partial.replace(path)


def _rows(steps: int, starts: np.ndarray) -> np.ndarray:
    """Return each step's row in `obs`, which has an extra final observation for each episode."""
    return np.arange(steps) + np.searchsorted(starts, np.arange(steps), side="right")


def _read_npz(path: Path) -> Demonstrations:
    if not zipfile.is_zipfile(path):
        raise ScriptError(f"{path} is not a complete npz file. Write it with numpy.savez. {LAYOUT}")
    try:
        with np.load(path, allow_pickle=False) as file:
            names = {name.lower(): name for name in file.files}
            obs_names = {
                name.partition(".")[2]: name
                for name in file.files
                if name.partition(".")[0].lower() in ("obs", "observations")
            }
            action_name = names.get("actions") or names.get("acts")
            if not obs_names or not action_name:
                raise ScriptError(f"{path} holds {', '.join(file.files) or 'nothing'}. {LAYOUT}")
            size = sum(file.zip.getinfo(f"{name}.npy").file_size for name in obs_names.values())
            require_memory(str(path), size, "Use fewer episodes.")
            obs = {key: np.atleast_1d(file[name]) for key, name in obs_names.items()}
            actions = np.atleast_1d(file[action_name])
            starts = file[names["indices"]] if "indices" in names else None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "holds pickled objects" if "pickle" in str(error) else f"is damaged ({error})"
        raise ScriptError(f"{path} {cause}. Save it again as plain numeric arrays.") from error

    rows, expected = np.arange(len(actions)), len(actions)
    if starts is not None:
        if starts.ndim != 1 or (np.diff([0, *starts, len(actions)]) <= 0).any():
            raise ScriptError(f"{path}: `indices` must rise from above 0 to below {len(actions)}.")
        rows, expected = _rows(len(actions), starts), len(actions) + len(starts) + 1
    for key, array in obs.items():
        if len(array) != expected:
            finals = "" if starts is None else f" and {len(starts) + 1} final observations"
            raise ScriptError(
                f"{path}: `{obs_names[key]}` has {len(array)} rows, for {len(actions)} actions"
                f"{finals}. {LAYOUT}"
            )
    return Demonstrations(obs, rows, actions)


def _read_dataset(folder: Path, observations: gym.Space) -> Demonstrations:
    """Read a Hugging Face dataset folder directly from its Arrow buffers.

    The `datasets` library is avoided because it creates a Python object for each pixel.
    """
    try:
        import pyarrow
    except ImportError as error:
        raise missing_extra("A Hugging Face dataset folder", "huggingface") from error
    spaces = parts_of(observations)
    try:
        counts = np.array([len(_unnest(acts)) for _, acts in _episodes(folder)], int)
        if not len(counts):
            raise ScriptError(
                f"{folder} holds no episodes in .arrow or .parquet files. Check the path."
            )
        obs: dict[str, np.ndarray] = {}
        actions, row = [], 0
        for (frames, acts), count in zip(_episodes(folder), counts, strict=True):
            is_dict = pyarrow.types.is_struct(frames.type)
            parts = (
                {f.name: frames.field(f.name) for f in frames.type} if is_dict else {WHOLE: frames}
            )
            for key, part in parts.items():
                values = _unnest(part)
                if key not in obs:  # A dataset may store pixels as wider integers.
                    pixels = (
                        key in spaces and spaces[key].dtype == np.uint8 and values.dtype.kind == "i"
                    )
                    shape = (int(counts.sum()) + len(counts), *values.shape[1:])
                    dtype = np.dtype(np.uint8) if pixels else values.dtype
                    require_memory(
                        str(folder), math.prod(shape) * dtype.itemsize, "Use fewer episodes."
                    )
                    obs[key] = np.empty(shape, dtype)
                if obs[key].dtype == np.uint8 and not 0 <= values.min() <= values.max() <= 255:
                    raise ScriptError(
                        f"{folder} has observations from {values.min()} to {values.max()}, and "
                        "the env's are from 0 to 255. Check --env-id."
                    )
                obs[key][row : row + count + 1] = values.reshape(count + 1, *obs[key].shape[1:])
            actions.append(_unnest(acts).copy())
            row += count + 1
    except (KeyError, ValueError, OSError, pyarrow.ArrowException) as error:
        raise ScriptError(
            f"{folder} is not in imitation's layout, an episode a row in the columns `obs` and "
            f"`acts` ({error}). Save it with imitation.data.serialize.save."
        ) from error
    return Demonstrations(obs, _rows(counts.sum(), counts.cumsum()), np.concatenate(actions))


def _episodes(folder: Path) -> Iterator[tuple[Any, Any]]:
    import pyarrow
    import pyarrow.parquet

    for path in sorted([*folder.rglob("data*.arrow"), *folder.rglob("*.parquet")]):
        # Use a memory map, since one batch may be a whole shard, over half of which is list
        # offsets.
        with pyarrow.memory_map(str(path)) as file:
            if path.suffix == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(1, columns=["obs", "acts"])
            for batch in batches:
                obs, acts = (
                    getattr(batch[name], "storage", batch[name]) for name in ("obs", "acts")
                )
                yield from ((o.values, a.values) for o, a in zip(obs, acts, strict=True))


def _unnest(array: Any) -> np.ndarray:
    """Convert nested Arrow lists of equal length to a NumPy array."""
    shape = [len(array)]
    while hasattr((array := getattr(array, "storage", array)).type, "value_type"):
        shape.append(len(array[0]))
        array = array.flatten()
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def _check_observations(demos: Demonstrations, space: gym.Space, path: Path) -> None:
    def describe(shapes: dict[str, Any]) -> str:
        return str(shapes.get(WHOLE, shapes))

    parts = parts_of(space)
    demo_shapes = {key: array.shape[1:] for key, array in demos.obs.items()}

    def fits(key: str) -> bool:
        shape = parts[key].shape
        is_image = len(shape) == 3 and parts[key].dtype == np.uint8
        others = (shape[1:] + shape[:1], shape[2:] + shape[:2]) if is_image else ()
        return demo_shapes[key] in (shape, *others)

    if demo_shapes.keys() != parts.keys() or not all(map(fits, parts)):
        env_shapes = {key: part.shape for key, part in parts.items()}
        raise ScriptError(
            f"{path} has observations of shape {describe(demo_shapes)}, and the env's are "
            f"{describe(env_shapes)}. Check --env-id, or record demonstrations on this env."
        )
    for key, array in demos.obs.items():
        part = parts[key]
        if part.dtype == np.uint8 and array.ndim == 4 and array.dtype != np.uint8:
            raise ScriptError(
                f"{path} has {array.dtype} images. Save them as uint8, from 0 to 255."
            )
        _check_values(array, part, f"{path} has observations")


def _checked_actions(actions: np.ndarray, space: gym.Space, path: Path) -> np.ndarray:
    shape = space.shape or ()
    if actions.shape[1:] != shape and not math.prod(actions.shape[1:]) == math.prod(shape) == 1:
        raise ScriptError(
            f"{path} has actions of shape {actions.shape[1:]}, and the env's are {shape} "
            f"({space}). Check --env-id, or record demonstrations on this env."
        )
    actions = actions.reshape(-1, *shape)
    _check_values(actions, space, f"{path} has actions")
    if not choices(space):
        return actions.astype(np.float32)
    indices = to_indices(space, actions.astype(np.int64))
    return indices if shape else indices[:, 0]


def _check_values(array: np.ndarray, space: gym.Space, subject: str) -> None:
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and not np.isfinite(array).all()):
        raise ScriptError(f"{subject} that are not finite numbers. Remove those steps.")
    for component, size in enumerate(choices(space)):
        values = array.reshape(len(array), -1)[:, component]
        first = int(np.broadcast_to(first_choice(space), array.shape[1:]).flat[component])
        if not np.isin(values, range(first, first + size)).all():
            raise ScriptError(
                f"{subject} from {values.min():g} to {values.max():g}, and the env's are the whole "
                f"numbers from {first} to {first + size - 1}. Check --env-id."
            )
