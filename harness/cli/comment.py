"""`comment`. It imports only the standard library, so a workflow with a token installs nothing."""

from argparse import Namespace

from harness.github import post_comment


def comment(args: Namespace) -> int:
    lines = post_comment(args.report, args.repo, args.sha, args.run_url, args.image_branch)
    print(*lines, sep="\n")
    return 0
