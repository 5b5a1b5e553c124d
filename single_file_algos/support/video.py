"""Record some of the first env's episodes as MP4 files, without a display."""

import importlib.util
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from .cli import missing_extra


def is_recorded(episode: int) -> bool:
    """Return whether to record an episode: cubes below 1,000, then every 1,000th."""
    return round(episode ** (1 / 3)) ** 3 == episode if episode < 1000 else episode % 1000 == 0


class RecordFirstEnv(VectorWrapper):
    """Streams the first env's frames to disk.

    Unlike Gymnasium's recorders, it needs no `render`.
    """

    def __init__(self, envs: VectorEnv, folder: Path, get_frame: Callable[[Any], Any]) -> None:
        super().__init__(envs)
        self.folder = folder
        self.get_frame = get_frame
        self.episode = 0
        self.encoder: Generator[None, np.ndarray | None, None] | None = None
        if not importlib.util.find_spec("imageio_ffmpeg"):
            raise missing_extra("--capture-video", "video")

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._record(obs)
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        if terminated[0] or truncated[0]:
            self._finish_file()
            self.episode += 1
        self._record(obs)
        return obs, rewards, terminated, truncated, info

    def close(self, **kwargs: Any) -> None:
        self._finish_file()
        self.env.close(**kwargs)

    def _record(self, obs: Any) -> None:
        if not is_recorded(self.episode):
            return
        try:
            frame = np.ascontiguousarray(self.get_frame(obs))
        except gym.error.DependencyNotInstalled as error:
            raise missing_extra("Rendering this env", "video") from error
        if self.encoder is None:
            import imageio_ffmpeg

            self.folder.mkdir(parents=True, exist_ok=True)
            self.encoder = imageio_ffmpeg.write_frames(
                str(self.folder / f"episode-{self.episode}.mp4"),
                size=(frame.shape[1], frame.shape[0]),
                fps=self.metadata.get("render_fps", 30),
                macro_block_size=2,
            )
            self.encoder.send(None)
        self.encoder.send(frame)

    def _finish_file(self) -> None:
        if self.encoder is not None:
            self.encoder.close()
            self.encoder = None
