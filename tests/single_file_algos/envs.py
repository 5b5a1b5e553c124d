"""Small envs whose right answers are known."""

import copy

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Both the observation and the reward are the step number. Episodes last three steps."""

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
    """The image's bright half shows which of two actions earns 1. Episodes last eight steps."""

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


class PoisonedAtRandom(gym.Env):
    """Returns NaN observations from step 40 if its seed is a multiple of 4. Rejects NaN actions."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.t, self.poisoned = 0, seed % 4 == 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        obs = np.nan if self.poisoned and self.t >= 40 else self.np_random.random()
        return np.array([obs], np.float32), float(action[0]), False, self.t % 7 == 0, {}


class RaisesAtRandom(PoisonedAtRandom):
    def step(self, action):
        obs, *rest = super().step(action)
        if np.isnan(obs):
            raise RuntimeError("the simulator crashed")
        return obs, *rest


class GlobalStream(PoisonedAtRandom):
    def step(self, action):
        return np.random.random(1).astype(np.float32), float(action[0]), False, False, {}


class Sign(gym.Env):
    """The observation's sign shows which of two actions earns 1. Episodes last eight steps."""

    def __init__(self, actions, best, observations=None):
        self.action_space, self.best = actions, np.array(best, actions.dtype)
        self.observation_space = observations or gym.spaces.Box(-1, 1, (2,))

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        obs = self.observation_space.sample()
        self.side = int((obs["sign"] if isinstance(obs, dict) else obs)[-1] > 0)
        return obs

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space, action
        self.t += 1
        reward = float(np.abs(action - self.best[self.side]).max() < 1)
        return self.observe(), reward, False, self.t == 8, {}


class Motor(Counter):
    """Scales its action in place."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, action):
        action *= 100
        return super().step(action)


class FloatPixels(Pixels):
    """The bright half has the value `lit`, and the other half is 0."""

    def __init__(self, low, high, lit):
        self.lit = lit
        super().__init__("last", (8, 8))
        self.observation_space = gym.spaces.Box(low, high, (8, 8, 3), np.float32)

    def image(self):
        return (super().image() > 0) * np.float32(self.lit)


class Lives(gym.Wrapper):
    """Ends an episode at every step, and resets the game only when it is over."""

    is_over = True

    def step(self, action):
        self.obs, reward, self.is_over, truncated, info = super().step(action)
        return self.obs, reward, True, truncated, info

    def reset(self, **options):
        return super().reset(**options) if self.is_over else (self.obs, {})


def arcade():
    """Return a three-step game whose true score is 6, and whose clipped rewards sum to 3."""
    counted = gym.wrappers.RecordEpisodeStatistics(Counter(True, False))
    return gym.wrappers.ClipReward(counted, -1, 1)


gym.register("Arcade-v0", arcade)
gym.register("ArcadeLives-v0", lambda: Lives(arcade()))
gym.register("ArcadeCutShort-v0", arcade, max_episode_steps=2)
gym.register("Motor-v0", lambda: Motor(True, False))
gym.register("PixelsUnit-v0", lambda: FloatPixels(0, 1, 1))
gym.register("PixelsNoLimit-v0", lambda: FloatPixels(0, np.finfo(np.float32).max, 1))
gym.register("PixelsNegative-v0", lambda: FloatPixels(-2, 0, -2))
gym.register("PixelsSkewed-v0", lambda: FloatPixels(-4, 2, 2))

_spaces = gym.spaces
_parts = dict(
    noise=_spaces.Box(-1, 1, (2, 2)), room=_spaces.Discrete(3), sign=_spaces.MultiBinary(2)
)
for _name, _settings in {
    "Start": (_spaces.Discrete(3, start=-1), [-1, 1]),
    "Multi": (_spaces.MultiDiscrete([3, 2]), [[2, 1], [0, 0]]),
    "Grid": (_spaces.MultiDiscrete([[2], [3]], start=[[5], [-1]]), [[[6], [-1]], [[5], [1]]]),
    "Binary": (_spaces.MultiBinary(3), [[1, 0, 1], [0, 1, 1]]),
    "Unbounded": (_spaces.Box(-np.inf, np.inf, (1,)), [[-1.5], [1.5]]),
    "Integers": (_spaces.Box(-1, 1, (1,), np.int64), [[-1], [1]]),
    "Dict": (_spaces.Discrete(2), [0, 1], _spaces.Dict(_parts)),
}.items():
    gym.register(f"Sign{_name}-v0", lambda settings=_settings: Sign(*copy.deepcopy(settings)))
gym.register("PoisonedAtRandom-v0", PoisonedAtRandom)
gym.register("RaisesAtRandom-v0", RaisesAtRandom)
gym.register("GlobalStream-v0", GlobalStream)
gym.register("Dies-v0", lambda: Counter(True, False))
gym.register("TimesOut-v0", lambda: Counter(False, True))
gym.register("DiesAtTheLimit-v0", lambda: Counter(True, True))
gym.register("Poison-v0", lambda: Poison(True, False))
gym.register("PixelsContinuous-v0", lambda: Pixels("last", continuous=True))
gym.register("PixelsSmall-v0", lambda: Pixels("last", (18, 22)))
for _layout in ("last", "first", "grey", "stack-last", "stack-first", "dict"):
    gym.register(f"Pixels-{_layout}-v0", lambda layout=_layout: Pixels(layout))
