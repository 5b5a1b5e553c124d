"""The sentence for each reason that a check of the audit can give.

A failure says what was measured, why that harms learning, and the usual fix.
"""

from harness.judging.audit.results import Judgment

PASSED = {
    "rewards-aligned": "Edited rewards trained their own steps and no later ones ({count} tried).",
    "no-leak": "No edit trained a step of another episode or env ({count} boundaries tried).",
    "bootstraps": (
        "Steps bootstrapped from later observations ({count} seen, {edges} of them at the end of "
        "a rollout)."
    ),
    "time-limit-bootstraps": (
        "Truncated episodes bootstrapped from their final observation ({count} tried)."
    ),
    "time-limit-counted": (
        "Episodes that reached the env's time limit of {limit} steps bootstrapped from their final "
        "observation. The script counts the steps itself, and ignores an earlier truncation."
    ),
    "terminal-ends": "Terminated episodes did not use their final observation ({count} tried).",
    "no-reset-step": "No final observation was trained on as a step ({count} episodes seen).",
    "no-broadcast": "No operation combined shapes [N] and [N, 1].",
    "broadcast-harmless": (
        "Shapes [N] and [N, 1] are combined, but matching them leaves the gradient as it is."
    ),
    "discounts-agree": "{name} and the agent both discount by {discount:.6g}.",
    "channels-right": "Images of shape {env_shape} reach the first convolution as {shape}.",
    "optimizers-sound": (
        "Every parameter that a loss trains is in an optimizer, and gradients are cleared between "
        "steps."
    ),
    "seeded": "One seed repeats, another seed differs, and no env is a copy of another.",
    "repeats": "Two runs train alike. The command has no {{seed}}, so no other seed was tried.",
    "ranks-agree": "All {ranks} ranks held the same weights and normalizers for {count} updates.",
}

FAILED = {
    "reward-trains-later-step": (
        "{count} of {tested} edited rewards trained the step after their own{at_edge}. An action "
        "then gets credit for a reward that came before it. Store each reward at the index of the "
        "action that earned it, and detach the target."
    ),
    "reward-misses-own-step": (
        "In {count} of {tested} episodes, editing the {kind} did not change the gradient of its "
        "own step{at_edge}. The action that earned a reward gets no credit for it. Check that "
        "rewards are stored, shuffled and flattened in the same order as observations."
    ),
    "reward-leaks-back": (
        "In {count} of {tested} episodes, the first reward trained the last step of the episode "
        "before{at_edge}. Returns then include rewards that the actions could not affect. Cut the "
        "return at every step that terminates or truncates, and check that the flag is not off by "
        "one step."
    ),
    "observation-leaks-back": (
        "In {count} of {tested} episodes, the first observation trained the last step of the "
        "episode before{at_edge}. That step is then valued by a state that it did not lead to. "
        "After an automatic reset, bootstrap from the final observation in `info`, not from the "
        "observation that `step` returned."
    ),
    "reward-leaks-forward": (
        "In {count} of {tested} episodes, the last reward trained the first step of the next "
        "episode{at_edge}. An action then gets credit for another episode's result. Store each "
        "reward at the index of the action that earned it."
    ),
    "observation-leaks-forward": (
        "In {count} of {tested} episodes, the final observation trained the first step of the next "
        "episode{at_edge}. The agent then learns from a history that never happened. Clear stacked "
        "frames and recurrent states at each reset."
    ),
    "stray-steps": (
        "{count} steps of episodes that had no edit were trained by an edited {value}. Steps then "
        "learn from what happened in another episode or env. Check that all arrays are flattened "
        "and indexed in the same order, and that no target mixes the rows of a batch."
    ),
    "no-bootstrap": (
        "{count} of {tested} steps were trained neither by a later observation nor by a later "
        "reward. The agent then learns only immediate rewards. Compute the target from the next "
        "observation, and check the sign of the `done` mask."
    ),
    "no-bootstrap-at-edge": (
        "In {count} of {tested} rollouts that ended inside an episode, the last step did not use "
        "the next observation. The return is then cut short, or completed with the wrong value. "
        "Evaluate the critic on the observation that follows the rollout."
    ),
    "time-limit-is-terminal": (
        "In {count} of {tested} truncated episodes, the final observation did not train the last "
        "step{at_edge}. The agent then takes running out of time for the end of all reward, "
        "although it cannot see the clock. Bootstrap from the final observation when `truncated` "
        "is true, and mask only by `terminated`."
    ),
    "terminal-bootstraps": (
        "In {count} of {tested} terminated episodes, the final observation trained the last "
        "step{at_edge}. The agent then expects more reward after the end, and does not learn to "
        "seek or avoid it. Multiply the next value by `1 - terminated`."
    ),
    "trains-on-reset": (
        "The final observations of {count} episodes were trained on as if a step started there. "
        "Gymnasium 1 and EnvPool reset in the step after an episode ends, and that step ignores "
        "its action and earns no reward. Leave it out of the loss, or use "
        "`autoreset_mode=AutoresetMode.SAME_STEP`."
    ),
    "broadcasts": (
        "Shapes [{size}] and [{size}, 1] become [{size}, {size}] here, and matching them changes "
        "the gradient. Each row is then trained against every other row. Give both operands one "
        "shape, for example with `squeeze(-1)`."
    ),
    "discounts-differ": (
        "{name} discounts by {discount:.6g}, but the agent by {agent:.6g}. Rewards are then scaled "
        "for a different horizon, so the value targets are not of the size that the loss's "
        "coefficients assume. Give the normalizer the agent's gamma."
    ),
    "channels-misplaced": (
        "Images of shape {env_shape} reach the first convolution as {shape}, which it reads as "
        "[channels, height, width]. Its filters then slide over colours, and share no weights "
        "along one side of the image. Transpose the image so that its channels come first."
    ),
    "pixels-scrambled": (
        "Images of shape {env_shape} reach the first convolution as {shape}, but with the channels "
        "still interleaved. Neighbouring values are then no longer neighbouring pixels. Use "
        "`permute` to move the channels, not `reshape` or `view`."
    ),
    "not-optimized": (
        "This loss gives a gradient to {size:,} parameters that are in no optimizer, the first of "
        "shape {shapes[0]}. They keep their initial values throughout training. Add them to an "
        "optimizer, or call `requires_grad_(False)` if they are meant to stay fixed."
    ),
    "never-cleared": (
        "Over this optimizer's first {count} steps, each gradient was added to the previous one. "
        "Every update then repeats all earlier ones. Call `zero_grad()` before each backward pass."
    ),
    "cleared-too-early": (
        "In each of this optimizer's first {count} steps, all of its gradients were zero. Its "
        "parameters then never learn. Call `zero_grad()` before the backward pass, not after it."
    ),
    "seed-does-not-repeat": (
        "Two runs with the same seed differed in {cause}. No result can then be reproduced, and "
        "every comparison needs more seeds. Seed torch, NumPy and `random`, pass the seed to the "
        "first `reset`, and call `action_space.seed`."
    ),
    "seeds-are-alike": (
        "Two different seeds gave the same gradients. Their runs are then one run, and hide how "
        "much results vary. Derive every generator's seed from the seed argument."
    ),
    "envs-are-copies": (
        "Among {count} parallel envs, some start from the same observations. They then add less "
        "variety to a batch than their number suggests. Give each env its own seed, such as "
        "`seed + index`."
    ),
    "weights-drift": (
        "From update {update} on, the {ranks} ranks held different weights or gradients. Each then "
        "trains its own agent on a part of the data. Wrap the whole network in "
        "DistributedDataParallel, or broadcast the weights and average every gradient."
    ),
    "normalizers-drift": (
        "From update {update} on, the {ranks} ranks held different statistics in {name}. The "
        "shared weights then see differently scaled values on each rank, and a checkpoint keeps "
        "only one scale. Reduce the statistics across the ranks whenever they are updated."
    ),
}

NOT_APPLICABLE = {
    "endings-hidden": "A wrapper hides the ends of the env's episodes, as for a fixed horizon.",
    "rewards-replaced": "A wrapper replaces the env's rewards, as in imitation learning.",
    "never-bootstraps": "No step bootstraps from a later observation, as with Monte Carlo returns.",
    "no-time-limit": "The env has no time limit, and was not seen to truncate an episode.",
    "no-normalizer": "No reward normalizer with a discount was found.",
    "no-images": "The env has no images.",
    "no-convolution": "No convolution is given the env's images.",
    "one-rank": "The script runs as one rank.",
}

UNKNOWN = {
    "crashed": "The script failed before its first updates.",
    "disturbed": (
        "The script works, but failed with frozen weights or on the recorded env ({error})."
    ),
    "timed-out": (
        "A run did not reach enough updates in time. Shorten the script's warm-up, or raise "
        "--timeout."
    ),
    "endings-lost": (
        "A wrapper hides the ends of the env's episodes from the agent. If that is intended, as "
        "for a fixed horizon, add this check to [allow]."
    ),
    "jax": "The script trains with JAX, and the audit can only see into torch.",
    "no-optimizer": "No torch.optim optimizer took a step, so there was no training to look at.",
    "no-env": "The script stepped no env of Gymnasium, Gym or EnvPool that the audit can replace.",
    "no-room-for-code": (
        "The steps could not be told apart by their observations. A discrete space needs about "
        "ten values or more for that, given to the network one-hot or as a number."
    ),
    "rows-unidentified": (
        "The recorded observations could not be recognized in the inputs of the networks that "
        "learn from rewards, or the script ended after too few steps."
    ),
    "not-repeatable": (
        "The script trains on different batches in each run, even with the global generators "
        "seeded, so no edit can be traced."
    ),
    "no-response": "No edit to a reward changed the gradient of any network that could be seen.",
    "world-model": (
        "The only networks that could be seen predict the immediate reward. The agent seems to "
        "learn from a model of the env, which the audit cannot follow."
    ),
    "goals": "The script seems to compute its own rewards from relabelled goals.",
    "spread": (
        "Too few steps gave a clear answer. The script ended early, does not repeat, or normalizes "
        "so few values together that every edit moves them all."
    ),
    "broadcast-untried": (
        "Shapes [{size}] and [{size}, 1] become [{size}, {size}] here, but the script could not be "
        "run with matching shapes to see whether that matters."
    ),
    "normalizer-unread": (
        "Rewards seem to be scaled by running statistics, but no discount was found beside them."
    ),
    "agent-discount-unread": "No `gamma` or `discount` was found near the optimizer's step.",
    "several-images": "The env has images of several shapes.",
    "ambiguous-image": "Images of shape {env_shape} could have their channels first or last.",
    "image-unrecognized": "The recorded image could not be recognized in the convolution's input.",
    "few-updates": "The script took too few optimizer steps that could be followed.",
    "sharded": "The parameters are sharded by {scheme}, so the ranks are meant to differ.",
}

SENTENCES = {
    "passed": PASSED,
    "failed": FAILED,
    "not-applicable": NOT_APPLICABLE,
    "unknown": UNKNOWN,
}


def judgment_sentence(judgment: Judgment) -> str:
    at_edge = ", all at the end of a rollout" if judgment.values.get("is_only_at_edge") else ""
    return SENTENCES[judgment.status][judgment.reason].format(at_edge=at_edge, **judgment.values)
