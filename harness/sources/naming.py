"""Which run a log belongs to, as far as its folder, its name and its header say."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from harness.errors import UserError
from harness.sources.logs import read_config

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


def guess_runs(
    files: list[Path], root: Path, env_id: str | None = None, seed: str | None = None
) -> list[Found]:
    if len(files) > MAX_FILES:
        raise UserError(f"{root} has over {MAX_FILES:,} log files. Name a folder further down.")
    groups: dict[Found, list[Path]] = defaultdict(list)
    for file in files:
        guess = _identify(file, root, env_id, seed)
        groups[guess].append(file)
    return [guess._replace(files=tuple(files)) for guess, files in groups.items()]


def run_without_logs(
    folder: Path, root: Path, env_id: str | None = None, seed: str | None = None
) -> Found:
    return _identify(folder / "no-log", root, env_id, seed)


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
