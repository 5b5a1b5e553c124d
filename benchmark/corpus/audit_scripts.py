"""The scripts and the bugs on which the audit is measured."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmark.patches import PATCHES, Patch, bug
from benchmark.sb3_patches import BUFFERS, DQN, ON_POLICY, PPO, SAC, SB3_PATCHES

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"


class Subject(NamedTuple):
    """A command to audit."""

    library: str  # the name of its distribution
    arguments: str  # of Python
    env_id: str
    known_faults: Sequence[str] = ()  # the checks that it fails, as its source confirms
    has_new_gymnasium: bool = False  # for CleanRL, whose scripts are written for 0.29

    @property
    def name(self) -> str:
        flags = self.arguments.removeprefix("-m single_file_algos.").replace(" demos.npz", "")
        return f"{self.library} {flags} {self.env_id}{' gymnasium-1' * self.has_new_gymnasium}"


class PlantedBug(NamedTuple):
    name: str
    check: str | None  # that should fail; None if no check looks for this kind of bug
    subject: Subject
    file: str = ""
    patches: Sequence[Patch] = ()
    is_from_real_fix: bool = False


def sb3(arguments: str, env_id: str = CARTPOLE) -> Subject:
    return Subject("stable_baselines3", f"train_sb3_defaults.py {arguments}", env_id)


def cleanrl(script: str, env_id: str = CARTPOLE, *known_faults: str) -> Subject:
    return Subject("cleanrl", script, env_id, known_faults)


def ours(arguments: str, env_id: str = CARTPOLE) -> Subject:
    return Subject("curvediff", f"-m single_file_algos.{arguments}", env_id)


SB3_ENVS = {"PPO": CARTPOLE, "A2C": CARTPOLE, "DQN": CARTPOLE, "TD3": PENDULUM, "SAC": PENDULUM}
CLEANRL_PPO = cleanrl("ppo.py", CARTPOLE, "time-limit")
CLEANRL_CONTINUOUS_PPO = cleanrl("ppo_continuous_action.py", PENDULUM, "time-limit")
CLEANRL_PQN = cleanrl("pqn.py", CARTPOLE, "time-limit")
CLEANRL_DQN, CLEANRL_TD3 = cleanrl("dqn.py"), cleanrl("td3_continuous_action.py", PENDULUM)
CLEANRL_SAC = cleanrl("sac_continuous_action.py", PENDULUM)
SMALL_PROCGEN = "ppo --num-envs 8 --num-steps 32 --network impala"

SUBJECTS = (
    *(sb3(name + flag, env) for name, env in SB3_ENVS.items() for flag in ("", " --normalize")),
    sb3("A2C --num-envs 2 --subprocesses"),
    sb3("A2C --num-envs 4", "ChannelsFirstNoise-v0"),
    CLEANRL_DQN,
    cleanrl("c51.py"),
    cleanrl("ddpg_continuous_action.py", PENDULUM),
    CLEANRL_TD3,
    CLEANRL_SAC,
    CLEANRL_PPO,
    CLEANRL_CONTINUOUS_PPO,
    CLEANRL_PQN,
    CLEANRL_PPO._replace(known_faults=("time-limit", "autoreset"), has_new_gymnasium=True),
    Subject("tianshou", "train_tianshou.py ppo", CARTPOLE),
    Subject("tianshou", "train_tianshou.py dqn", CARTPOLE),
    Subject("torchrl", "train_torchrl.py", PENDULUM),
    ours("ppo"),
    ours("ppo", PENDULUM),
    ours("ppo --envpool"),
    ours(SMALL_PROCGEN, "starpilot"),
    ours("ppg"),
    ours("gail --demos demos.npz"),
)


def edit(old: str, new: str) -> list[Patch]:
    return [bug("", "", old, new)]


def in_sb3(
    name: str, check: str | None, subject: Subject, file: str, *patches: Patch
) -> PlantedBug:
    """Return a bug that Stable-Baselines3 has fixed. Without patches, lockstep's corpus has it."""
    known = [patch for _, _, patch in SB3_PATCHES if patch.name == name]
    return PlantedBug(
        f"sb3-{name}", check, subject, f"stable_baselines3/{file}", patches or known, True
    )


def in_our_ppo(
    name: str, check: str, patches: Sequence[Patch] = (), env_id: str = CARTPOLE
) -> PlantedBug:
    known = [patch for patch in PATCHES if patch.name == name]
    return PlantedBug(
        name, check, ours("ppo", env_id), "single_file_algos/ppo.py", patches or known
    )


def in_cleanrl(name: str, check: str | None, subject: Subject, old: str, new: str) -> PlantedBug:
    is_real = name.isdigit()
    return PlantedBug(f"cleanrl-{name}", check, subject, subject.arguments, edit(old, new), is_real)


# A number is the pull request that fixed the bug. The other fixes are in SB3's changelog.
BUGS = (
    in_sb3(
        "77",
        "terminal",
        sb3("SAC", PENDULUM),
        SAC,
        *edit("next_q_values = next_q_values - ent_coef * next_log_prob.reshape(-1, 1)", "pass"),
        *edit(
            "discounts * next_q_values",
            "discounts * next_q_values - ent_coef * next_log_prob[:, None]",
        ),
    ),
    in_sb3("110", "episode-leak", sb3("A2C"), ON_POLICY),
    in_sb3("185", "bootstrap", sb3("PPO"), BUFFERS),
    in_sb3(
        "213",
        "image-layout",
        # -O skips the assertion that was added later to catch this.
        Subject("stable_baselines3", "-O train_sb3_defaults.py A2C", "ChannelsFirstNoise-v0"),
        "common/base_class.py",
        *edit("and not is_image_space_channels_first(\n", "and bool(\n"),
    ),
    in_sb3("243", "time-limit", sb3("TD3", PENDULUM), BUFFERS),
    in_sb3(
        "392",
        "optimizer",
        sb3("SAC --reload", PENDULUM),
        "common/base_class.py",
        *edit('f"{name}.data", pytorch_variables[name].data', "name, pytorch_variables[name]"),
    ),
    in_sb3("658", "time-limit", sb3("PPO --normalize", PENDULUM), ON_POLICY),
    in_sb3(
        "948",
        "episode-leak",
        sb3("DQN --save-memory"),
        BUFFERS,
        *edit("if optimize_memory_usage and handle_timeout_termination:", "if False:"),
    ),
    in_sb3(
        "terminal-stored", "episode-leak", sb3("DQN --normalize"), "common/off_policy_algorithm.py"
    ),
    in_sb3(
        "terminal-unnormalized", None, sb3("A2C --normalize"), "common/vec_env/vec_normalize.py"
    ),
    in_sb3(
        "one-seed",
        "seeding",
        sb3("A2C --num-envs 2 --subprocesses"),
        "common/vec_env/base_vec_env.py",
    ),
    in_cleanrl(
        "209",
        "discount",
        CLEANRL_CONTINUOUS_PPO,
        "NormalizeReward(env, gamma=gamma)",
        "NormalizeReward(env)",
    )._replace(
        subject=CLEANRL_CONTINUOUS_PPO._replace(arguments="ppo_continuous_action.py --gamma 0.999")
    ),
    in_cleanrl(
        "281", None, CLEANRL_TD3, "randn_like(data.actions, ", "randn_like(data.actions[0], "
    ),
    in_cleanrl(
        "494",
        "episode-leak",
        CLEANRL_PQN,
        "* next_value) * nextnonterminal",
        "* next_value * nextnonterminal)",
    ),
    PlantedBug("reward-norm-gamma", "discount", ours("ppo --reward-norm-gamma 0.9")),
    PlantedBug("channels", "image-layout", ours(f"{SMALL_PROCGEN} --channels first", "starpilot")),
    in_our_ppo("normalizer-gamma", "discount"),
    in_our_ppo("no-bootstrap", "time-limit", env_id=PENDULUM),
    in_our_ppo("across-episodes", "episode-leak"),
    in_our_ppo(
        "stale-last-value",
        "bootstrap",
        edit("[values[1:], last_value]", "[values[1:], values[-1]]"),
        PENDULUM,
    ),
    in_our_ppo(
        "envs-swapped",
        "reward-alignment",
        edit("normalize(rewards, dones)", "normalize(rewards, dones)[:, ::-1]"),
    ),
    in_cleanrl(
        "no-mask",
        "episode-leak",  # after a termination, it stores the next episode's first observation
        CLEANRL_DQN,
        "(1 - data.dones.flatten())",
        "(1 - 0 * data.dones.flatten())",
    ),
    in_cleanrl(
        "same-observation",
        "bootstrap",
        CLEANRL_DQN,
        "target_network(data.next_observations)",
        "target_network(data.observations)",
    ),
    in_cleanrl(
        "target-broadcasts",
        "broadcast",
        CLEANRL_SAC,
        "(min_qf_next_target).view(-1)",
        "min_qf_next_target",
    ),
    in_cleanrl(
        "second-critic",
        "optimizer",
        CLEANRL_SAC,
        "list(qf1.parameters()) + list(qf2.parameters())",
        "qf1.parameters()",
    ),
    in_cleanrl(
        "flatten-order",
        "reward-alignment",
        CLEANRL_PPO,
        "returns.reshape(-1)",
        "returns.T.reshape(-1)",
    ),
    in_cleanrl(
        "late-reward",
        "reward-alignment",
        CLEANRL_PPO,
        "delta = rewards[t] +",
        "delta = rewards[t - 1] +",
    ),
    PlantedBug("cleanrl-gymnasium-1", "autoreset", CLEANRL_PPO._replace(has_new_gymnasium=True)),
    in_sb3(
        "zero-grad",
        "optimizer",
        sb3("DQN"),
        DQN,
        *edit("self.policy.optimizer.zero_grad()", "pass"),
    )._replace(is_from_real_fix=False),
    in_sb3(
        "value-shape", "broadcast", sb3("PPO"), PPO, *edit("values = values.flatten()", "pass")
    )._replace(is_from_real_fix=False),
)
