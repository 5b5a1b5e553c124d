"""Changes to ppo.py, as text edits: some harmless, and some classic bugs."""

from typing import NamedTuple


class Patch(NamedTuple):
    name: str
    is_bug: bool
    summary: str
    old: str
    new: str
    is_rounding: bool = False

    def apply(self, source: str) -> str:
        if self.old not in source:
            raise ValueError(f"The patch {self.name} no longer fits: its file lacks {self.old!r}.")
        return source.replace(self.old, self.new)


def harmless(name: str, summary: str, old: str, new: str) -> Patch:
    return Patch(name, False, summary, old, new)


def rounding(name: str, summary: str, old: str, new: str) -> Patch:
    return Patch(name, False, summary, old, new, is_rounding=True)


def bug(name: str, summary: str, old: str, new: str) -> Patch:
    return Patch(name, True, summary, old, new)


PATCHES = (
    rounding(
        "reorder",
        "Reorder the sum in the TD error",
        "rewards + args.gamma * next_values - values",
        "args.gamma * next_values - values + rewards",
    ),
    rounding(
        "unfused-adam", "Use Adam's plain kernel, not the fused one", "fused=True", "fused=False"
    ),
    rounding(
        "logsumexp",
        "Write out the log-softmax",
        "x.log_softmax(-1)",
        "x - x.exp().sum(-1, keepdim=True).log()",
    ),
    rounding(
        "slices",
        "Accumulate the gradient over slices of a minibatch",
        "machine.slices(minibatch, size)",
        "machine.slices(minibatch, 50)",
    ),
    rounding(
        "reciprocal",
        "Standardize advantages by a product",
        "(minibatch.advantages - mean) / (std + 1e-8)",
        "(minibatch.advantages - mean) * (1 / (std + 1e-8))",
    ),
    harmless(
        "random-stream",
        "Draw from another random stream",
        "np.random.default_rng(args.seed)",
        "np.random.default_rng([args.seed, 1])",
    ),
    harmless("adam-epsilon", "Adam's epsilon is 1e-8, not 1e-5", "eps=1e-5", "eps=1e-8"),
    harmless(
        "population-std",
        "Standardize advantages over n, not n - 1",
        "torch.std_mean(minibatch.advantages",
        "torch.std_mean(minibatch.advantages, correction=0",
    ),
    bug(
        "normalizer-gamma",
        "The reward normalizer discounts by 0.9, not by gamma",
        "self.gamma * self.returns",
        "0.9 * self.returns",
    ),
    bug(
        "no-bootstrap",
        "No bootstrap at a time limit",
        "np.where(terminated, 0, final_value)",
        "np.where(done, 0, final_value)",
    ),
    bug(
        "across-episodes",
        "Advantages run across episode ends",
        "gae_lambda * ~dones",
        "gae_lambda * np.ones(dones.shape)",
    ),
    bug(
        "entropy-sign",
        "The entropy bonus has the wrong sign",
        "- args.ent_coef * entropy",
        "+ args.ent_coef * entropy",
    ),
    bug(
        "stale-log-probs",
        "Stale log-probabilities, from the step before",
        "make_batch(agent, obs, policies,",
        "make_batch(agent, obs, np.vstack([policies[:1], policies[:-1]]),",
    ),
    bug(
        "clip-max",
        "The clipped objective takes the max, not the min",
        "pg_loss = -torch.min(",
        "pg_loss = -torch.max(",
    ),
)
