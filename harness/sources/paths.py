"""Infers a run's environment, seed and experiment from its path, and expands path patterns."""

import glob
import re
from pathlib import Path
from typing import NamedTuple

from harness.sources.options import is_in_seed_ranges

ALGORITHMS = (
    "a2c|a3c|acer|acktr|apex|appo|ars|c51|crossq|d4pg|ddpg|ddqn|dqn|dreamer(?:v\\d)?|drq(?:v2)?|her|"
    "impala|iqn|mpo|ppg|ppo[12]?(?:_lstm)?|pqn|qrdqn|r2d2|rainbow|redq|reinforce|rpo|sac|td3|"
    "tdmpc2?|tqc|trpo|vpg"
)
HYPERPARAMETERS = (
    "activation|alpha|batch|batchsize|beta|bs|buffer|clip|coef|coeff|decay|depth|dim|discount|"
    "dropout|ent|entropy|envs|epochs|eps|epsilon|gae|gamma|hidden|hiddens|horizon|kl|lam|lambda|"
    "layers|learning|lr|minibatch|minibatches|mixer|momentum|noise|nstep|nsteps|optimizer|sigma|steps|"
    "tau|temperature|timesteps|units|utd|width"
)
# In a path, these words mark a hyperparameter when a number follows. As keys in a configuration
# file they are too vague to mean that.
VAGUE_HYPERPARAMETERS = (
    "agents|epoch|freq|h|k|layer|len|length|levels?|n|rate|ratio|scale|size|std|step"
)
# Settings and columns that hold the name of an experiment.
EXPERIMENT_KEYS = (
    *("exp_name", "algo", "algorithm", "alg"),
    *("agent", "method", "variant", "condition"),
)

ALGORITHM = re.compile(rf"(?<![a-z])(?:{ALGORITHMS})(?![a-z])", re.I)
HYPERPARAMETER_WITH_VALUE = re.compile(
    rf"(?<![^\W_])(?:{HYPERPARAMETERS}|{VAGUE_HYPERPARAMETERS})"
    r"[-_=/ ]?\d[\d.]*(?:e-?\d+)?(?![^\W_])",
    re.I,
)
_TIME_OF_DAY = r"\d\d[-_:.]?\d\d(?:[-_:.]?\d\d(?:[-_.]\d{3,6}(?!\d))?)?"
# A stamp is a date, a time or a random id. It makes a run's name unique, and means nothing else.
STAMP = re.compile(
    "|".join(
        [
            r"(?:offline-)?run-\d{8}_\d{6}-[^/]+",  # W&B's run folder
            r"(?<=_)[0-9a-f]{5}_\d{5}_\d+(?=_)",  # Ray Tune's trial id
            r"[0-9a-f]{8}_\d\d_\d\d_\d\d-\d\d_\d\d_\d\d",  # TorchRL's id and date
            r"20\d\d-\d\d-\d\d_\d\d-\d\d-\d\d[^\W_]\w{5,7}(?=/|$)",  # A date with a random suffix
            rf"(?<!\d)20\d\d[-_./]?[01]\d[-_./]?[0-3]\d(?:[-_T/ ]{{0,2}}{_TIME_OF_DAY})?(?!\d)",
            rf"(?<!\d)\d\d[-_.]\d\d[-_.]20\d\d(?:[-_T/ ]{_TIME_OF_DAY})?(?!\d)",
            r"(?<![\d.])(?:\d\d[01]\d[0-3]\d[-_]\d{6}|[01]\d-[0-3]\d_\d\d-\d\d(?:-\d\d)?)(?!\d)",
            r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d(?:_[^/_]+)?",  # torch's default: date and host
            r"(?<!\d)\d\d(?:-\d\d){2}_\d\d(?:-\d\d){2}-\d{6}",  # skrl's date
            r"(?<=_)\d\d(?:-\d\d){3}(?![^/])",  # rl_games' date
            r"(?<!\d)\d\d[-:]\d\d[-:]\d\d(?:[-_]\d\d[-:]\d\d[-:]\d\d)?(?!\d)",
            r"(?<![\d.])1[4-9]\d{8}(?:\d{3}|\.\d+)?(?!\d)",  # Unix time
            r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",  # A UUID
            r"(?<![^\W_])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{8,}(?![^\W_])",  # A hash
        ]
    )
)
ENV_NAMESPACES = r"ALE|dm_control|phys2d|tabular|MinAtar|Meta-World|gym_\w+|seals|popgym"
_NAMESPACE = rf"(?:(?<![^/])(?:{ENV_NAMESPACES})/)?"
GYM_ID = re.compile(rf"{_NAMESPACE}(?<![^/_=,])[A-Za-z][A-Za-z0-9]*(?:-[A-Za-z0-9]+)*?-v\d+")
CLEANRL_RUN = re.compile(
    rf"(?P<env>{_NAMESPACE}[^/]+?)__(?P<name>[^/]+)__(?P<seed>\d+)__(?P<time>\d+)"
)
ZOO_RUN = re.compile(rf"(?<![^/])({ALGORITHMS})/[^/]+-v\d+_\d+(?![^/_])")  # RL Zoo: ALGO/ENV_N
# Numbers that a word labels as a seed or a repeat, most explicit first.
SEED_PATTERNS = (
    re.compile(r"(?:seed|(?<![a-z])s)[-_= ]?(\d+)(?!\.?\d)", re.I),
    re.compile(r"(?:run|(?<![a-z])(?:trial|rep|repeat|version))[-_= ]?(\d+)(?!\.?\d)", re.I),
)
# A number at the end of a name, as in SB3's PPO_1. In d3rlpy's names a masked date follows it.
TRAILING_NUMBER = re.compile(r"(?<!\de)[-_](\d+)(?=_\0{14}(?![^/])|(?![^/]))")
# Unlabelled numbers that probably count repeats, most likely first.
COUNTER_PATTERNS = (
    re.compile(r"-v\d+[-_](\d+)(?![^/_])"),  # After a Gymnasium id, as in the RL Zoo
    re.compile(r"(?<![^/])(\d+)(?![^/])"),  # A whole folder name
    TRAILING_NUMBER,
)
# Words that say what kind of log a file or folder holds, and nothing about the run.
GENERIC_WORDS = (
    "csv|eval|evaluations?|events|history|lightning_logs|logs?|metrics|monitor|output|progress|"
    "results?|scalars|scores|summar(?:y|ies)|tb|tb_logs?|tensorboard|test|train|training|wandb"
)
GENERIC_AFFIX = re.compile(rf"(?:^|[-_.])(?:{GENERIC_WORDS})$|^(?:{GENERIC_WORDS})[-_.]", re.I)
RUN_SUBFOLDERS = re.compile(rf"(?:(?:^|/)(?:{GENERIC_WORDS}|\d{{10}}\.\d+|scalars/.*))+$", re.I)
# Subfolders of Hugging Face's Trainer and of Sample Factory, whose numbers are not seeds.
NUMBERED_SUBFOLDERS = re.compile(r"(^|/)(checkpoint-\d+|\.summary)(/.*)?$")
PATTERN_TOKEN = re.compile(r"(\{env_id\}|\{run\}|\{seed(?:[:=][^{}]*)?\}|\*\*/|\*)")
PLACEHOLDER_REGEXES = {"env_id": ".+?", "seed": r"\d+", "run": "[^/]+?"}
WILDCARD_REGEXES = {"*": "[^/]*", "**/": "(?:.*/)?"}


class ParsedPath(NamedTuple):
    """What a path says about the run that it belongs to."""

    run_path: str  # The leading part of the path, up to and including the run's own name.
    seed: int | None = None
    env_id: str | None = None  # Set only for an unmistakable id, such as CartPole-v1.
    parents: str = ""  # The folders above the run, which may name the environment.
    experiment: str = ""  # The words that remain without the seed, environment and stamps.
    is_counter: bool = False  # The seed is an unlabelled number, which may only count repeats.
    may_be_setting: bool = False  # The seed could instead be the value of some hyperparameter.
    has_stamp: bool = False
    cleanrl_time: int = 0  # The start time in a CleanRL run's name, and 0 for any other name.


class PathMatch(NamedTuple):
    """A folder or file that the user's side names, with the values of the pattern's fields."""

    path: Path
    env_id: str | None = None
    seed: int | None = None
    run: str | None = None  # Runs that differ in this field are repeats of one experiment.
    is_whole_side: bool = False  # The user named this one file as the side.


# Parsing paths


def parse_path(path: str) -> ParsedPath:
    """Infer the seed, environment and experiment name from a path relative to the side's root."""
    if cleanrl := CLEANRL_RUN.search(path):
        return ParsedPath(
            run_path=path[: cleanrl.end()],
            seed=int(cleanrl["seed"]),
            env_id=cleanrl["env"],
            parents=path[: cleanrl.start()],
            experiment=cleanrl["name"],
            cleanrl_time=int(cleanrl["time"]),
        )

    path = NUMBERED_SUBFOLDERS.sub("", path)
    masked = STAMP.sub(lambda stamp: _mask_stamp(stamp, path), path)
    seed, counter_pattern = _find_seed(masked)
    run_end = (masked + "/").index("/", seed.end()) if seed else len(RUN_SUBFOLDERS.sub("", path))
    masked_run = masked[:run_end]
    before_seed = masked_run[: seed.start()] if seed else masked_run
    folders_above, _, word_before_seed = before_seed.rpartition("/")
    parents = re.sub(r"[^/]*\0[^/]*/?", "", folders_above).strip("/")  # Drop stamped folders.
    env_id = gym_id(masked_run)
    # A number that follows an algorithm, the environment or a stamp is no hyperparameter's value.
    is_explained = ALGORITHM.search(word_before_seed) or word_before_seed.endswith(env_id or "\0")
    return ParsedPath(
        run_path=path[:run_end],
        seed=int(seed[1]) if seed else None,
        env_id=env_id,
        parents=parents,
        experiment=_experiment_words(masked_run, seed, env_id, parents),
        is_counter=counter_pattern is not None,
        may_be_setting=counter_pattern is TRAILING_NUMBER and not is_explained,
        has_stamp="\0" in masked_run,
    )


def _mask_stamp(stamp: re.Match[str], path: str) -> str:
    """Return a stamp as NUL characters of the same length, so that positions stay the same.

    A long number that follows the word `seed` is a seed, and is returned unchanged.
    """
    follows_seed_word = re.search(r"(seed|(?<![a-z])s)[-_= ]?$", path[: stamp.start()], re.I)
    return stamp[0] if follows_seed_word and stamp[0].isdigit() else re.sub("[^/]", "\0", stamp[0])


def _find_seed(path: str) -> tuple[re.Match[str] | None, re.Pattern[str] | None]:
    """Return the number most likely to be the seed, and its counter pattern if it is unlabelled."""
    value_ends = {setting.end() for setting in HYPERPARAMETER_WITH_VALUE.finditer(path)}
    for pattern in (*SEED_PATTERNS, *COUNTER_PATTERNS):
        if numbers := [match for match in pattern.finditer(path) if match.end(1) not in value_ends]:
            return numbers[-1], pattern if pattern in COUNTER_PATTERNS else None
    return None, None


def _experiment_words(
    masked_run: str, seed: re.Match[str] | None, env_id: str | None, parents: str
) -> str:
    """Return the words of a run's path without its seed, environment, stamps and job id."""
    template = masked_run
    if seed:
        after_seed = re.sub(r"^([-_])\d{5,}(?![^/_-])", r"\1*", masked_run[seed.end(1) :])
        template = masked_run[: seed.start(1)] + "{seed}" + after_seed
    template = re.sub(r"\0+", "*", template)
    if env_id:
        template = template.replace(env_id, "{env_id}")
    elif parents and "/" not in parents and template.startswith(f"{parents}/"):
        template = "{env_id}" + template[len(parents) :]
    variable_parts = r"(seed|run|(?<![a-z])s)?[-_= ]?\{seed\}|\{env_id\}|\*"
    remainder = re.sub(variable_parts, " ", template, flags=re.I)
    words = re.split(r"[\s/_,]+|(?<!\de)-", remainder)  # The hyphen in 1e-3 does not split.
    return " ".join(filter(None, words))


def experiment_markers(text: str) -> frozenset[str]:
    """Return the algorithms and hyperparameter values in a path, such as `ppo` and `lr0.1`."""
    markers = ALGORITHM.findall(text) + HYPERPARAMETER_WITH_VALUE.findall(text)
    return frozenset(map(str.lower, markers))


def gym_id(path: str) -> str | None:
    """Return the last Gymnasium id in a path, such as `CartPole-v1`, or None."""
    return next(reversed(GYM_ID.findall(path)), None)


def without_algorithm(env_id: str) -> str:
    """Return a name such as `SAC-Hopper-v2` without the algorithm at its start or end."""
    affix = rf"^(?:(?:{ALGORITHMS})[-_/ ]+)+(?!v\d+$)|(?:[-_/ ]+(?:{ALGORITHMS}))+$"
    return re.sub(affix, "", env_id, flags=re.I) or env_id


def without_generic_words(stem: str) -> str:
    """Return a file's name without words such as `progress`. The rest may name a run or an env."""
    stem = re.sub(r"^run-(.*?)-tag-.*", r"\1", stem)  # TensorBoard's downloads: run-RUN-tag-TAG
    while (shorter := GENERIC_AFFIX.sub("", stem)) != stem:
        stem = shorter
    return stem.strip(".")


# Path patterns, such as logs/{env_id}/seed{seed}


def is_pattern(text: str) -> bool:
    """Return whether the text contains a wildcard or a field such as `{seed}`."""
    return bool(PATTERN_TOKEN.search(text))


def pattern_root(pattern: str) -> Path:
    """Return the folder that comes before the pattern's first wildcard or field."""
    return Path(PATTERN_TOKEN.split(pattern)[0] + "x").parent


def match_pattern(pattern: str) -> list[PathMatch]:
    """Return the existing paths that match a pattern, with the values of its fields."""
    # CleanRL puts runs on ALE/Pong-v5 one folder down, where '*__ppo__*' would silently miss them.
    pattern = re.sub(r"(?<![^/])\*(?=__)", "**/*", pattern)
    regex, glob_template, seed_ranges = _translate_pattern(pattern)

    def expand(env_glob: str) -> list[str]:
        return sorted(glob.glob(glob_template.replace("\0", env_glob), recursive=True))  # noqa: PTH207

    # An id such as ALE/Pong-v5 spans two folders, and its first folder is not an environment.
    two_level = expand("*/*") if "\0" in glob_template else []
    namespaced = [path for path in two_level if _has_namespaced_env(path, regex)]
    namespace_folders = {str(parent) for path in namespaced for parent in Path(path).parents}
    one_level = [path for path in expand("*") if path not in namespace_folders]
    matches = []
    for path in dict.fromkeys((*one_level, *namespaced)):
        if match := re.fullmatch(regex, path):
            fields = match.groupdict()
            seed = int(fields["seed"]) if "seed" in fields else None
            if all(is_in_seed_ranges(seed or 0, ranges) for ranges in seed_ranges):
                matches.append(PathMatch(Path(path), fields.get("env_id"), seed, fields.get("run")))
    return matches


def _translate_pattern(pattern: str) -> tuple[str, str, list[str]]:
    """Return a pattern as a regular expression, as a glob, and the seed ranges that it requires.

    In the glob, a NUL character stands for `{env_id}`, which may be one folder or two.
    """
    regex, glob_template, seed_ranges = "", "", []
    for token in PATTERN_TOKEN.split(pattern):
        field = re.fullmatch(r"\{(\w+)(?:[:=](.*))?\}", token)
        if field and PATTERN_TOKEN.fullmatch(token):
            name, ranges = field.groups()
            if ranges is not None:
                seed_ranges.append(ranges)
            is_repeated = f"<{name}>" in regex
            regex += f"(?P={name})" if is_repeated else f"(?P<{name}>{PLACEHOLDER_REGEXES[name]})"
            glob_template += "\0" if name == "env_id" else "*"
        else:
            regex += WILDCARD_REGEXES.get(token, re.escape(token))
            glob_template += token if token in WILDCARD_REGEXES else glob.escape(token)
    return regex, glob_template, seed_ranges


def _has_namespaced_env(path: str, regex: str) -> bool:
    """Return whether the `{env_id}` in this path is a namespace followed by a Gymnasium id."""
    match = re.fullmatch(regex, path)
    return bool(match and re.fullmatch(r"(?![^/]*-v\d+/)[^/]+/[^/]+-v\d+", match["env_id"]))
