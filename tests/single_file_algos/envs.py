"""Small envs whose right answers are known."""

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Observes its step number, and pays it. Episodes take three steps."""

    observation_space = gym.spaces.Box(0, 10, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, terminates, truncates):
        self.terminates, self.truncates = terminates, truncates

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        over = self.t == 3
        obs = np.array([self.t], np.float32)
        return obs, float(self.t), over and self.terminates, over and self.truncates, {}


class Pixels(gym.Env):
    """A bright half says which of two actions pays 1. Episodes take eight steps."""

    def __init__(self, layout, size=(36, 44), continuous=False):
        self.layout, self.size, self.continuous = layout, size, continuous
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(2)
        self.side = 0
        self.observation_space = gym.spaces.Box(0, 255, self.image().shape, np.uint8)
        if layout == "dict":
            speed = gym.spaces.Box(90, 110, (2,))
            self.observation_space = gym.spaces.Dict(camera=self.observation_space, a_speed=speed)

    def image(self):
        height, width = self.size
        image = np.zeros((height, width, 3), np.uint8)
        image[:, self.side * width // 2 : (self.side + 1) * width // 2] = (250, 120, 30)
        first = image.transpose(2, 0, 1).copy()
        return {
            "last": image,
            "dict": image,
            "first": first,
            "grey": image[..., 0],
            "stack-last": np.stack([image, image // 2]),
            "stack-first": np.stack([first, first // 2]),
        }[self.layout]

    def observe(self):
        self.side = int(self.np_random.integers(2))
        if self.layout == "dict":
            return {
                "camera": self.image(),
                "a_speed": self.np_random.uniform(90, 110, 2).astype("f"),
            }
        return self.image()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        reward = float(int(action[0] > 0 if self.continuous else action) == self.side)
        return self.observe(), reward, False, self.t == 8, {}


class Poison(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float("nan"), *rest


gym.register("Dies-v0", lambda: Counter(True, False))
gym.register("TimesOut-v0", lambda: Counter(False, True))
gym.register("DiesAtTheLimit-v0", lambda: Counter(True, True))
gym.register("Poison-v0", lambda: Poison(True, False))
gym.register("PixelsContinuous-v0", lambda: Pixels("last", continuous=True))
gym.register("PixelsSmall-v0", lambda: Pixels("last", (18, 22)))
for _layout in ("last", "first", "grey", "stack-last", "stack-first", "dict"):
    gym.register(f"Pixels-{_layout}-v0", lambda layout=_layout: Pixels(layout))
