"""An actor-critic in NumPy, which gives the audit's checks what the probe would capture."""

from dataclasses import dataclass

import numpy as np

from harness.judging.audit.captures import ENV_EVENTS, BackwardPass, BatchRows, RunCapture
from harness.judging.audit.edits import OBSERVATION_EDITS, REWARD_EDITS, numbers_by_env, plan_edits
from harness.judging.audit.flow_checks import Circumstances, FlowChecks
from harness.judging.audit.responses import measure_response
from harness.judging.audit.rows import identify_rows
from harness.probe.audit.protocol import RESET, STEP, TERMINATED, TRUNCATED, Recording
from harness.probe.audit.recording import CodeSequence, edited_code, episodes, reward_after


def running_mean(values):
    """Of [steps, envs, ...], over the steps so far of each env."""
    counts = np.arange(1, len(values) + 1).reshape(-1, *[1] * (values.ndim - 1))
    return values.cumsum(0) / counts


@dataclass
class Agent:
    bug: str = ""
    seed: int = 0
    envs: int = 3
    steps: int = 64
    rollouts: int = 6
    minibatch: int = 64
    code_size: int = 3
    gae_lambda: float = 0.95
    normalizes: bool = False  # each env's observations and rewards, by running statistics
    networks: tuple = ("actor", "critic")

    def play(self, name, observation_edits, reward_edits):
        """Return the env's log, and its steps as an env that resets in the same step gives them."""
        events, steps = [], []
        for length, ending in episodes(Recording(self.seed), name):
            for event in [RESET, *[STEP] * (length - 1), ending]:
                number = len(events) - 1
                if event != RESET:
                    sign = -1 if number in reward_edits.get(name, ()) else 1
                    steps.append((number, sign * reward_after(name, number), event))
                events.append((event, 0, 0))
            if len(steps) > self.steps * self.rollouts:
                break
        codes = CodeSequence(name, self.code_size).at(np.arange(len(events)))
        edited = observation_edits.get(name, [])
        codes[edited] = edited_code(codes[edited])
        if self.normalizes:
            mean = running_mean(codes)
            codes = (codes - mean) / np.sqrt(running_mean(codes**2) - mean**2 + 1e-4)
        numbers, rewards, kinds = np.array(steps[: self.steps * self.rollouts + 1]).T
        numbers = numbers.astype(int)
        return (
            np.array(events, ENV_EVENTS),
            numbers,
            codes[numbers],
            codes[numbers + 1],
            rewards,
            kinds,
        )

    def run(self, observation_edits=None, reward_edits=None):
        names = [f"0-{number}" for number in range(self.envs)]
        logs, *columns = zip(
            *(self.play(name, observation_edits or {}, reward_edits or {}) for name in names),
            strict=True,
        )
        numbers, seen, following, rewards, kinds = (np.stack(column, 1) for column in columns)
        if self.normalizes:
            returns = rewards.copy()
            for t in range(1, len(returns)):
                returns[t] += 0.99 * returns[t - 1] * (kinds[t - 1] == STEP)
            rewards = rewards / np.sqrt(running_mean(returns**2))
        generator = np.random.default_rng(self.seed)
        weights = generator.normal(size=self.code_size) * (0.3 if self.normalizes else 1)
        values, next_values = np.tanh(seen @ weights), np.tanh(following @ weights)
        passes = []
        for start in range(0, self.steps * self.rollouts, self.steps):
            span = slice(start, start + self.steps)
            advantages = self.advantages(
                rewards[span], values[start : span.stop + 1], next_values[span], kinds[span]
            ).ravel()
            counts = dict(zip(names, numbers[span.stop] + 1, strict=True))
            order = generator.permutation(len(advantages))
            for rows in np.array_split(order, max(1, len(order) // self.minibatch)):
                own, features = advantages[rows], seen[span].reshape(-1, self.code_size)[rows]
                actor = generator.normal(size=len(own)) * (own - own.mean()) / own.std()
                gradients = {"actor": actor, "critic": -own}
                networks = {
                    name: BatchRows(gradients[name][:, None], [features], 1, True)
                    for name in self.networks
                }
                passes.append(BackwardPass(counts, networks))
        facts = {"env": [{"code_size": self.code_size, "levels": 0}]}
        return RunCapture(dict(zip(names, logs, strict=True)), passes, facts)

    def advantages(self, rewards, values, next_values, kinds):
        continues, bootstraps = kinds == STEP, kinds != TERMINATED
        next_values = next_values.copy()
        match self.bug:
            case "late-reward":
                rewards = np.roll(rewards, 1, 0)
            case "early-reward":
                rewards = np.roll(rewards, -1, 0)
            case "other-env":
                rewards = rewards + np.roll(rewards, 1, 1)
            case "last-reward-dropped":
                rewards = rewards * continues
            case "no-mask":
                continues = np.ones_like(continues)
            case "no-mask-at-time-limit":
                continues = bootstraps
            case "reset-observation":
                next_values = values[1:]
            case "reset-observation-at-edge":
                next_values[-1], bootstraps[-1] = values[-1], True
            case "cut-at-edge":
                next_values[-1] *= kinds[-1] == TRUNCATED
            case "time-limit":
                bootstraps = continues
            case "terminal":
                bootstraps = np.ones_like(continues)
        advantages = rewards + 0.99 * next_values * bootstraps - values[:-1]
        for t in reversed(range(len(advantages) - 1)):
            advantages[t] += 0.99 * self.gae_lambda * continues[t] * advantages[t + 1]
        return advantages

    def checks(self):
        reference, responses = identify_rows(self.run()), []
        for kinds, argument in (
            (REWARD_EDITS, "reward_edits"),
            (OBSERVATION_EDITS, "observation_edits"),
        ):
            for edits in plan_edits(reference, kinds):
                run = self.run(**{argument: numbers_by_env(edits, reference.episodes)})
                responses += [
                    measure_response(network, reference.episodes, edits, run)
                    for network in reference.networks
                ]
        return FlowChecks(reference, responses, Circumstances())

    def statuses(self):
        return {name: judgment.status for name, judgment in self.checks().judge().items()}
