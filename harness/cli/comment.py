"""The `comment` command. It imports only the standard library, so workflows install nothing."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.services.comment import post_comment


def add_comment_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "report", type=Path, metavar="DIR", help="a report's folder, or a folder of several reports"
    )
    parser.add_argument("--repo", help="the repository", required=True, metavar="OWNER/NAME")
    parser.add_argument(
        "--sha",
        help="the commit that was checked, which identifies the pull request",
        required=True,
    )
    parser.add_argument(
        "--run-url", help="the address of the full report", required=True, metavar="URL"
    )
    parser.add_argument("--image-branch", help="host the picture on this branch", metavar="NAME")


def run_comment(args: Namespace) -> int:
    lines = post_comment(args.report, args.repo, args.sha, args.run_url, args.image_branch)
    print(*lines, sep="\n")
    return 0
