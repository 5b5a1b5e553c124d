"""What a tag may be, here and in Weights & Biases."""

from harness.base.errors import UserError
from harness.base.files import digest

MAX_TAG_LENGTH = 200
DIRTY = "-dirty-"  # in the name of uncommitted code, between git's name and a hash


def check_tag(tag: str) -> None:
    if not tag.strip() or not tag.isprintable() or len(tag) > MAX_TAG_LENGTH:
        raise UserError(
            f"A tag is 1 to {MAX_TAG_LENGTH} printable characters, and {tag!r} is "
            "not. Pick another."
        )


def short_tag(tag: str) -> str:
    """W&B takes 64 characters. The start and end stay readable, and a hash keeps tags apart."""
    return tag if len(tag) <= 64 else f"{tag[:30]}-{digest(tag, length=8)}-{tag[-24:]}"


def command_tag(name: str) -> str:
    """Tells W&B which of a suite's commands a run is, even if the script tracks by itself."""
    return f"command:{name}"
