"""Other people's logs, as a folder or a path pattern: which files are which run?"""

import contextlib
import glob
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.errors import UserError, listing
from harness.runs import DEFAULT_METRIC, Side
from harness.sources.logs import log_files, read_config, read_run, require_metric
from harness.sources.options import ReadOptions

MAX_FILES = 100_000
CLEANRL_NAME = re.compile(r"(?P<env>[^/]+?)__(?P<exp>[^/]+)__(?P<seed>\d+)__(?P<time>\d+)")
GYM_ID = re.compile(r"(?:^|(?<=[/_]))[A-Za-z][A-Za-z0-9]*(?:-[A-Za-z0-9]+)*?-v\d+")
SEED_NAMES = (r"(?:seed|(?<![a-z])s)[-_= ]?(\d+)", r"run[-_= ]?(\d+)", r"(?<![^/_-])(\d+)(?=/|$)")
ATARI_NAMESPACE = "ALE"
PATTERN_ADVICE = "Say which is which with a pattern, such as 'logs/{env_id}/seed{seed}'."


class Found(NamedTuple):
    env_id: str
    seed: int
    place: Path
    files: tuple[Path, ...] = ()
    experiment: str = ""
    time: int = 0  # known only from CleanRL's names


def is_pattern(text: str) -> bool:
    return any(mark in text for mark in ("{env_id}", "{seed}", "*"))


def side_from_logs(text: str, options: ReadOptions) -> Side:
    root = Path(text).expanduser()
    if root.exists():
        files = log_files(root, follow_links=True) if root.is_dir() else [root]
        found = _guess_runs(files, root if root.is_dir() else root.parent)
        found += _runs_without_logs(files, root) if root.is_dir() else []
    else:
        found = _match_pattern(str(root))
    if not any(run.files for run in found):
        raise UserError(
            f"There are no logs at {text}. Looked for TensorBoard events, metrics.csv, "
            "progress.csv and Monitor files. Check the path. A pattern goes in quotes, and has "
            "{env_id}, {seed} or *."
        )
    found, notes = _one_for_each_seed(found, text)
    runs = []
    for done, run in enumerate(found):
        options.on_progress(text, done, len(found))
        flags = read_config(run.place) or ({"exp_name": run.experiment} if run.experiment else {})
        runs.append(
            read_run(run.env_id, run.seed, list(run.files), options, facts={"flags": flags})
        )
    metric = options.metric or DEFAULT_METRIC
    require_metric(runs, text, metric)
    curves = [run.curve for run in runs if run.curve]
    if curves and all(np.array_equal(c.steps, np.arange(len(c.steps)) + 1) for c in curves):
        notes.append("The logs have no step column, so a step here is one row.")
    return Side(text, runs, metric, notes)


def _match_pattern(pattern: str) -> list[Found]:
    regex, wildcard = "", ""
    for piece in re.split(r"(\{env_id\}|\{seed\}|\*\*/|\*)", pattern):
        if piece in ("{env_id}", "{seed}"):
            name = piece.strip("{}")
            shape = r"\d+" if name == "seed" else ".+?"
            regex += f"(?P={name})" if f"<{name}>" in regex else f"(?P<{name}>{shape})"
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
    base = Path(re.split(r"[{*]", pattern)[0] + "x").parent
    groups: dict[tuple[str | None, str | None, Path], list[Path]] = defaultdict(list)
    for name in (*plain, *spanning):
        if match := re.fullmatch(regex, name):
            path, fields = Path(name), match.groupdict()
            key = (fields.get("env_id"), fields.get("seed"), path if path.is_dir() else path.parent)
            groups[key] += log_files(path) if path.is_dir() else [path]

    found = []
    for (env_id, seed, place), files in groups.items():
        if not files and seed is not None:  # a seed's folder with no logs is a failed run
            found.append(_identify(place / "no-log", base, env_id, seed))
            continue
        guesses = _guess_runs(sorted(set(files)), base, env_id, seed)
        if (
            seed is not None
            and len({guess.env_id for guess in guesses}) == 1
            and not guesses[0].time
        ):
            guesses = [guesses[0]._replace(place=place, files=tuple(files))]
        found += guesses
    return list(dict.fromkeys(found))


def _runs_without_logs(files: list[Path], root: Path) -> list[Found]:
    """Folders named like their neighbours but for a number, in which a run died before logging."""
    logged = {folder for file in files for folder in file.parents if root in folder.parents}
    shapes = {(folder.parent, re.sub(r"\d+", "0", folder.name)) for folder in logged}
    empty = (
        folder
        for parent in sorted({parent for parent, _ in shapes})
        for folder in sorted(parent.iterdir())
        if folder not in logged and (parent, re.sub(r"\d+", "0", folder.name)) in shapes
    )
    found = []
    for folder in filter(Path.is_dir, empty):
        with contextlib.suppress(UserError):
            found.append(_identify(folder / "no-log", root, None, None))
    return found


def _spans(path: str, regex: str) -> bool:
    """Whether the env id in this path is a namespace and a Gymnasium id."""
    match = re.fullmatch(regex, path)
    return bool(match and re.fullmatch(r"(?![^/]*-v\d+/)[^/]+/[^/]+-v\d+", match["env_id"]))


def _guess_runs(
    files: list[Path], root: Path, env_id: str | None = None, seed: str | None = None
) -> list[Found]:
    if len(files) > MAX_FILES:
        raise UserError(f"{root} has over {MAX_FILES:,} log files. Name a folder further down.")
    groups: dict[Found, list[Path]] = defaultdict(list)
    for file in files:
        guess = _identify(file, root, env_id, seed)
        groups[guess].append(file)
    return [guess._replace(files=tuple(files)) for guess, files in groups.items()]


def _identify(file: Path, root: Path, env_id: str | None, seed: str | None) -> Found:
    """From the script's own config, else CleanRL's folder name, else what the path looks like."""
    place = file.parent
    below = str(place.relative_to(root))
    whole = f"{root.resolve().name}/{below}"
    config = read_config(place)
    cleanrl = CLEANRL_NAME.search(whole)
    time = int(cleanrl["time"]) if cleanrl else 0
    if "env_id" in config and isinstance(config.get("seed"), int):
        named = str(config["env_id"]), config["seed"], str(config.get("exp_name", ""))
    elif cleanrl:
        namespace = (
            f"{ATARI_NAMESPACE}/"
            if whole[: cleanrl.start()].endswith(f"{ATARI_NAMESPACE}/")
            else ""
        )
        named = namespace + cleanrl["env"], int(cleanrl["seed"]), cleanrl["exp"]
        place = root.resolve().parent / whole[: cleanrl.end()]  # its subfolders are the same run
    else:
        named = *_from_path(file, below, root, env_id, seed), ""
    return Found(env_id or named[0], int(seed or named[1]), place, (), named[2], time)


def _from_path(
    file: Path, below: str, root: Path, env_id: str | None, seed: str | None
) -> tuple[str, int]:
    if re.search(SEED_NAMES[0], file.stem, re.I) and file.suffix == ".csv":  # metrics_seed1.csv
        below, file = f"{below}/{file.stem}".removeprefix("./"), file.with_name("log")
    seed_match = next(
        (found[-1] for name in SEED_NAMES if (found := list(re.finditer(name, below, re.I)))), None
    )
    if seed is None and not seed_match and below != "." and not GYM_ID.fullmatch(below):
        raise UserError(f"Cannot tell which seed {file} is. {PATTERN_ADVICE}")
    if not env_id:
        in_name = re.fullmatch(r"(?:progress|metrics)[-_](.+)\.csv", file.name, re.I)
        in_header = re.match(rb'.{0,4}#.*env_id"+: *"+([^"]+)"', _first_line(file))
        in_path = list(GYM_ID.finditer(f"{root.resolve().name}/{below}"))
        if in_header and in_header[1] != b"None":
            env_id = in_header[1].decode(errors="replace")
        elif in_name:
            env_id = in_name[1]
        elif in_path:
            start, end = in_path[-1].span()
            namespaced = in_path[-1].string[:start].endswith(f"{ATARI_NAMESPACE}/")
            env_id = in_path[-1].string[start - 4 * namespaced : end]
        else:  # the folders above the seed's
            env_id = below[: seed_match.start()].rpartition("/")[0] if seed_match else ""
    return env_id or "env", int(seed_match[1]) if seed_match else 0


def _first_line(file: Path) -> bytes:
    if not file.is_file():
        return b""
    with file.open("rb") as opened:
        return opened.readline(1000)


def _one_for_each_seed(found: list[Found], label: str) -> tuple[list[Found], list[str]]:
    by_env: dict[str, dict[int, list[Found]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(found, key=lambda run: (run.env_id, run.seed, run.time)):
        by_env[run.env_id][run.seed].append(run)
    chosen, repeated = [], []
    for env_id, seeds in by_env.items():
        experiments = sorted(
            {run.experiment for runs in seeds.values() for run in runs if run.files}
        )
        if len(experiments) > 1:
            raise UserError(
                f"{label} holds several experiments on {env_id} ({listing(experiments)}), which "
                "must not be pooled. Pick one with a pattern, such as "
                f"'runs/*__{experiments[-1]}__*'."
            )
        for seed, runs in seeds.items():
            runs = runs if runs[0].time else [run for run in runs if run.files] or runs[:1]
            if len(runs) > 1 and not runs[0].time:
                places = listing(run.place for run in runs)
                raise UserError(f"{places} all look like {env_id}, seed {seed}. {PATTERN_ADVICE}")
            chosen.append(runs[-1])
            repeated += [f"{env_id} seed {seed}"] if len(runs) > 1 else []
    note = f"{label} has several runs of {listing(repeated)}; only the newest of each is used."
    return chosen, [note] if repeated else []
