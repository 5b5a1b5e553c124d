"""What a name or a path says of a run, and what a path pattern matches."""

import glob
import re
from pathlib import Path
from typing import NamedTuple

from harness.sources.options import is_among_seeds

ALGORITHMS = (
    "a2c|a3c|acer|acktr|apex|appo|ars|c51|crossq|d4pg|ddpg|ddqn|dqn|dreamer(?:v\\d)?|drq(?:v2)?|her|"
    "impala|iqn|mpo|ppg|ppo[12]?(?:_lstm)?|pqn|qrdqn|r2d2|rainbow|redq|reinforce|rpo|sac|td3|"
    "tdmpc2?|tqc|trpo|vpg"
)
SETTINGS = (
    "activation|alpha|batch|batchsize|beta|bs|buffer|clip|coef|coeff|decay|depth|dim|discount|"
    "dropout|ent|entropy|envs|epochs|eps|epsilon|gae|gamma|hidden|hiddens|horizon|kl|lam|lambda|"
    "layers|learning|lr|minibatch|minibatches|mixer|momentum|noise|nstep|nsteps|optimizer|sigma|steps|"
    "tau|temperature|timesteps|units|utd|width"
)
# Before a number in a name these are settings too, though among a config's keys they mean little.
SHORT_SETTINGS = "agents|epoch|freq|h|k|layer|len|length|levels?|n|rate|ratio|scale|size|std|step"
NAME_KEYS = ("exp_name", "algo", "algorithm", "alg", "agent", "method", "variant", "condition")

ALGORITHM = re.compile(rf"(?<![a-z])(?:{ALGORITHMS})(?![a-z])", re.I)
SETTING_AND_VALUE = re.compile(
    rf"(?<![^\W_])(?:{SETTINGS}|{SHORT_SETTINGS})[-_=/ ]?\d[\d.]*(?:e-?\d+)?(?![^\W_])", re.I
)
# Stamps only tell one run from the next.
_CLOCK = r"\d\d[-_:.]?\d\d(?:[-_:.]?\d\d(?:[-_.]\d{3,6}(?!\d))?)?"
STAMP = re.compile(
    "|".join(
        [
            r"(?:offline-)?run-\d{8}_\d{6}-[^/]+",  # W&B
            r"(?<=_)[0-9a-f]{5}_\d{5}_\d+(?=_)",  # a trial of Ray Tune
            r"[0-9a-f]{8}_\d\d_\d\d_\d\d-\d\d_\d\d_\d\d",  # TorchRL
            r"20\d\d-\d\d-\d\d_\d\d-\d\d-\d\d[^\W_]\w{5,7}(?=/|$)",  # its date, with a suffix
            rf"(?<!\d)20\d\d[-_./]?[01]\d[-_./]?[0-3]\d(?:[-_T/ ]{{0,2}}{_CLOCK})?(?!\d)",
            rf"(?<!\d)\d\d[-_.]\d\d[-_.]20\d\d(?:[-_T/ ]{_CLOCK})?(?!\d)",
            r"(?<![\d.])(?:\d\d[01]\d[0-3]\d[-_]\d{6}|[01]\d-[0-3]\d_\d\d-\d\d(?:-\d\d)?)(?!\d)",
            r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d(?:_[^/_]+)?",  # torch's default, with the host
            r"(?<!\d)\d\d(?:-\d\d){2}_\d\d(?:-\d\d){2}-\d{6}",  # skrl
            r"(?<=_)\d\d(?:-\d\d){3}(?![^/])",  # rl_games
            r"(?<!\d)\d\d[-:]\d\d[-:]\d\d(?:[-_]\d\d[-:]\d\d[-:]\d\d)?(?!\d)",
            r"(?<![\d.])1[4-9]\d{8}(?:\d{3}|\.\d+)?(?!\d)",  # Unix time
            r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
            r"(?<![^\W_])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{8,}(?![^\W_])",  # a hash
        ]
    )
)
NAMESPACES = r"ALE|dm_control|phys2d|tabular|MinAtar|Meta-World|gym_\w+|seals|popgym"
_NAMESPACE = rf"(?:(?<![^/])(?:{NAMESPACES})/)?"
GYM_ID = re.compile(rf"{_NAMESPACE}(?<![^/_=,])[A-Za-z][A-Za-z0-9]*(?:-[A-Za-z0-9]+)*?-v\d+")
CLEANRL = re.compile(rf"(?P<env>{_NAMESPACE}[^/]+?)__(?P<name>[^/]+)__(?P<seed>\d+)__(?P<time>\d+)")
SEEDS = (
    re.compile(r"(?:seed|(?<![a-z])s)[-_= ]?(\d+)(?!\.?\d)", re.I),
    re.compile(r"(?:run|(?<![a-z])(?:trial|rep|repeat|version))[-_= ]?(\d+)(?!\.?\d)", re.I),
)
ZOO = re.compile(rf"(?<![^/])({ALGORITHMS})/[^/]+-v\d+_\d+(?![^/_])")
COUNTERS = (
    re.compile(r"-v\d+[-_](\d+)(?![^/_])"),  # the zoo's
    re.compile(r"(?<![^/])(\d+)(?![^/])"),
    re.compile(r"(?<!\de)[-_](\d+)(?=_\0{14}(?![^/])|(?![^/]))"),  # SB3's and d3rlpy's
)
# Folders and files inside a run, and names that say only what kind of log a file is.
PLAIN_WORDS = (
    "csv|eval|evaluations?|events|history|lightning_logs|logs?|metrics|monitor|output|progress|"
    "results?|scalars|scores|summar(?:y|ies)|tb|tb_logs?|tensorboard|test|train|training|wandb"
)
PLAIN_NAME = re.compile(rf"(?:^|[-_.])(?:{PLAIN_WORDS})$|^(?:{PLAIN_WORDS})[-_.]", re.I)
INSIDE_A_RUN = re.compile(rf"(?:(?:^|/)(?:{PLAIN_WORDS}|\d{{10}}\.\d+|scalars/.*))+$", re.I)
SAVED_BY_A_RUN = re.compile(r"(^|/)(checkpoint-\d+|\.summary)(/.*)?$")  # Trainer, Sample Factory
MARKS = re.compile(r"(\{env_id\}|\{run\}|\{seed(?:[:=][^{}]*)?\}|\*\*/|\*)")
SHAPES = {"env_id": ".+?", "seed": r"\d+", "run": "[^/]+?"}


class PathName(NamedTuple):
    place: str  # the start of the path, which is the run's own
    seed: int | None = None
    env_id: str | None = None  # if it is plainly one
    parents: str = ""  # the folders above the run, which may be the environment
    experiment: str = ""  # all the rest
    is_counter: bool = False  # the seed only counts repeats
    is_doubtful: bool = False  # it may be the value of a setting that we do not know
    is_dated: bool = False
    time: int = 0  # known only from CleanRL's names


def marks(text: str) -> frozenset[str]:
    """The algorithms and the settings that a path names, such as `ppo` and `lr0.1`."""
    return frozenset(map(str.lower, ALGORITHM.findall(text) + SETTING_AND_VALUE.findall(text)))


def parse_path(path: str) -> PathName:
    if cleanrl := CLEANRL.search(path):
        above, name = path[: cleanrl.start()], cleanrl["name"]
        return PathName(
            path[: cleanrl.end()], int(cleanrl["seed"]), cleanrl["env"],
            above, name, time=int(cleanrl["time"]),
        )  # fmt: skip

    path = SAVED_BY_A_RUN.sub("", path)
    # A stamp is blanked to its own length, so that positions in the two texts agree.
    masked = STAMP.sub(lambda stamp: _blanked(stamp, path), path)
    seed, counter = _seed_in(masked)
    end = len(INSIDE_A_RUN.sub("", path))
    if seed:
        end = (masked + "/").index("/", seed.end())
    own = masked[:end]
    start = seed.start() if seed else len(own)
    parents = re.sub(r"[^/]*\0[^/]*/?", "", own[:start].rpartition("/")[0]).strip("/")
    env_id = gym_id(own)
    pattern = own
    if seed:
        job_id = re.compile(r"^([-_])\d{5,}(?![^/_-])")
        pattern = own[: seed.start(1)] + "{seed}" + job_id.sub(r"\1*", own[seed.end(1) :])
    pattern = re.sub(r"\0+", "*", pattern)
    if env_id or (parents and pattern.startswith(f"{parents}/") and "/" not in parents):
        pattern = (
            pattern.replace(env_id, "{env_id}") if env_id else "{env_id}" + pattern[len(parents) :]
        )
    words = re.sub(
        r"(seed|run|(?<![a-z])s)?[-_= ]?\{seed\}|\{env_id\}|\*", " ", pattern, flags=re.I
    )
    word = own[:start].rpartition("/")[2]
    is_known_word = ALGORITHM.search(word) or word.endswith(env_id or "\0")
    return PathName(
        path[:end], int(seed[1]) if seed else None, env_id, parents,
        experiment=" ".join(filter(None, re.split(r"[\s/_,]+|(?<!\de)-", words))),
        is_counter=counter is not None,
        is_doubtful=counter is COUNTERS[-1] and not is_known_word,
        is_dated="\0" in own,
    )  # fmt: skip


def _blanked(stamp: re.Match[str], path: str) -> str:
    is_seed = re.search(r"(seed|(?<![a-z])s)[-_= ]?$", path[: stamp.start()], re.I)
    return stamp[0] if is_seed and stamp[0].isdigit() else re.sub("[^/]", "\0", stamp[0])


def _seed_in(path: str) -> tuple[re.Match[str] | None, re.Pattern[str] | None]:
    """The number that is most plainly a seed, and what kind of counter it is, if only that."""
    settings = {setting.end() for setting in SETTING_AND_VALUE.finditer(path)}
    for kind in (*SEEDS, *COUNTERS):
        if found := [match for match in kind.finditer(path) if match.end(1) not in settings]:
            return found[-1], kind if kind in COUNTERS else None
    return None, None


def without_algorithm(env_id: str) -> str:
    """Return a name such as `SAC-Hopper-v2` without the algorithm at its start or end."""
    affix = rf"^(?:(?:{ALGORITHMS})[-_/ ]+)+(?!v\d+$)|(?:[-_/ ]+(?:{ALGORITHMS}))+$"
    return re.sub(affix, "", env_id, flags=re.I) or env_id


def gym_id(path: str) -> str | None:
    return next(reversed(GYM_ID.findall(path)), None)


def telling_part(stem: str) -> str:
    """A file's name without words such as `progress`: all that may name a run or an environment."""
    stem = re.sub(r"^run-(.*?)-tag-.*", r"\1", stem)  # a download from TensorBoard
    while (shorter := PLAIN_NAME.sub("", stem)) != stem:
        stem = shorter
    return stem.strip(".")


class Match(NamedTuple):
    """A folder or a file, and what the user said of it."""

    path: Path
    env_id: str | None = None
    seed: int | None = None
    run: str | None = None  # any name: runs that differ in it are repeats of one experiment
    is_whole_side: bool = False  # a file that was named by itself


def is_pattern(text: str) -> bool:
    return bool(MARKS.search(text))


def fixed_folder(pattern: str) -> Path:
    return Path(MARKS.split(pattern)[0] + "x").parent


def match_pattern(pattern: str) -> list[Match]:
    # CleanRL files ALE/Pong-v5 one folder down, where '*__ppo__*' would silently miss it.
    pattern = re.sub(r"(?<![^/])\*(?=__)", "**/*", pattern)
    regex, wildcard, ranges = "", "", []
    for piece in MARKS.split(pattern):
        if placeholder := MARKS.fullmatch(piece) and re.fullmatch(r"\{(\w+)(?:[:=](.*))?\}", piece):
            name, seeds = placeholder.groups()
            ranges += [] if seeds is None else [seeds]
            regex += f"(?P={name})" if f"<{name}>" in regex else f"(?P<{name}>{SHAPES[name]})"
            wildcard += "\0" if name == "env_id" else "*"
        else:
            regex += {"*": "[^/]*", "**/": "(?:.*/)?"}.get(piece, re.escape(piece))
            wildcard += piece if piece in ("*", "**/") else glob.escape(piece)

    def paths(env_wildcard: str) -> list[str]:
        return sorted(glob.glob(wildcard.replace("\0", env_wildcard), recursive=True))  # noqa: PTH207

    # An id such as ALE/Pong-v5 spans two folders.
    spanning = [path for path in paths("*/*") if _spans(path, regex)] if "\0" in wildcard else []
    namespaces = {str(parent) for path in spanning for parent in Path(path).parents}
    plain = [path for path in paths("*") if path not in namespaces]
    found = []
    for name in dict.fromkeys((*plain, *spanning)):
        if match := re.fullmatch(regex, name):
            fields = match.groupdict()
            seed = int(fields["seed"]) if "seed" in fields else None
            if all(is_among_seeds(seed or 0, seeds) for seeds in ranges):
                found.append(Match(Path(name), fields.get("env_id"), seed, fields.get("run")))
    return found


def _spans(path: str, regex: str) -> bool:
    """Whether the env id in this path is a namespace and a Gymnasium id."""
    match = re.fullmatch(regex, path)
    return bool(match and re.fullmatch(r"(?![^/]*-v\d+/)[^/]+/[^/]+-v\d+", match["env_id"]))
