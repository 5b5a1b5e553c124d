"""The runs that a path pattern with {env_id}, {seed} and * matches."""

import glob
import re
from collections import defaultdict
from pathlib import Path

from harness.sources.logs import log_files
from harness.sources.naming import Found, guess_runs, names_a_seed, run_without_logs


def is_pattern(text: str) -> bool:
    return any(mark in text for mark in ("{env_id}", "{seed}", "*"))


def match_pattern(pattern: str) -> list[Found]:
    # CleanRL files ALE/Pong-v5 one folder down, where '*__ppo__*' would silently miss it.
    pattern = re.sub(r"(?<![^/])\*(?=__)", "**/*", pattern)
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
        # A seed's folder with no logs is a failed run.
        if not files and (seed is not None or names_a_seed(place.name)):
            found.append(run_without_logs(place, base, env_id, seed))
            continue
        guesses = guess_runs(sorted(set(files)), base, env_id, seed)
        if (
            seed is not None
            and len({guess.env_id for guess in guesses}) == 1
            and not guesses[0].time
        ):
            guesses = [guesses[0]._replace(place=place, files=tuple(dict.fromkeys(files)))]
        found += guesses
    return list(dict.fromkeys(found))


def _spans(path: str, regex: str) -> bool:
    """Whether the env id in this path is a namespace and a Gymnasium id."""
    match = re.fullmatch(regex, path)
    return bool(match and re.fullmatch(r"(?![^/]*-v\d+/)[^/]+/[^/]+-v\d+", match["env_id"]))
