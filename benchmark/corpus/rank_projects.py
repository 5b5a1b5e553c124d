"""Changes to the number of ranks and of accumulation steps, in our example and in TRL."""

from benchmark.corpus.project import Entry, Project, entries
from benchmark.patches import bug, rounding

TORCHRUN = (
    "-m torch.distributed.run --standalone --nproc-per-node {} reinforce_ranks.py --updates 15"
)
SCRIPT, CARTPOLE = "reinforce_ranks.py", "CartPole-v1"
SUMMED_LOSS = "(surprise * advantages[part]).sum() * ranks / samples"
FOUR_STEPS = (
    '"--accumulation-steps", type=int, default=1',
    '"--accumulation-steps", type=int, default=4',
)

TWO_RANKS = Project(
    "two-ranks",
    files=[f"docs/examples/{SCRIPT}"],
    metric="episodic_return",
    entries=entries(
        SCRIPT,
        TORCHRUN.format(2),
        CARTPOLE,
        rounding("ranks-accumulation", "Accumulate over four steps on each rank", *FOUR_STEPS),
        rounding(
            "ranks-buckets",
            "Let the gradients be views of DDP's buckets, and rescale the logits",
            "DistributedDataParallel(network)",
            "DistributedDataParallel(network, gradient_as_bucket_view=True)\n"
            "model.register_forward_hook(lambda module, inputs, output: output / 3 * 3)",
        ),
        bug(
            "ranks-normalizer",
            "The normalizer is not synchronized",
            "count, total, squares = sum_over_ranks(*moments)",
            "count, total, squares = moments",
        ),
        bug(
            "ranks-no-reduction",
            "The forward pass goes around DistributedDataParallel",
            "logits = model(",
            "logits = network(",
        ),
        bug(
            "ranks-same-episodes",
            "Every rank plays rank 0's episodes",
            "range(args.episodes)[rank::ranks]",
            "range(args.episodes)[::ranks]",
        ),
    ),
)

# In the projects below, the base has the fault too, where it does no harm. The change that exposes
# it is to the division of the batch. An entry's `old` and `new` are that change.

LAUNCHER = "benchmark/launch_ranks.py"
ONE_TO_TWO = "RANKS = 1", "RANKS = 2"


def division(name: str, fault: str, old: str, new: str, file: str = "launch_ranks.py") -> Entry:
    make = bug if fault else rounding
    arguments = f"launch_ranks.py --fault={fault}"
    return Entry(make(name, fault or "The same global batch", old, new), file, arguments, CARTPOLE)


DIVISIONS = Project(
    "divisions",
    files=[f"docs/examples/{SCRIPT}", LAUNCHER],
    metric="episodic_return",
    entries=[
        division("one-to-two-ranks", "", *ONE_TO_TWO),
        division("one-to-four-ranks", "", "RANKS = 1", "RANKS = 4"),
        division("one-to-four-steps", "", *FOUR_STEPS, SCRIPT),
        division("mean-of-rank-means", "mean-of-means", *ONE_TO_TWO),
        division("mean-of-step-means", "mean-of-means", *FOUR_STEPS, SCRIPT),
        division("baseline-of-one-rank", "local-baseline", *ONE_TO_TWO),
        division("normalizer-of-one-rank", "local-normalizer", *ONE_TO_TWO),
    ],
)

TRL = Project(
    "trl",
    files=["docs/examples/grpo.py"],
    metric="reward",
    entries=[
        *entries(
            "grpo.py",
            "grpo.py --seed {seed}",
            "letters",
            rounding(
                "grpo-accumulation",
                "Four accumulation steps, with the default loss",
                *FOUR_STEPS,
            ),
        ),
        *entries(
            "grpo.py",
            "grpo.py --seed {seed} --loss-type bnpo",
            "letters",
            bug(
                "grpo-bnpo",
                "Four accumulation steps, with a loss that each step normalizes",
                *FOUR_STEPS,
            ),
        ),
    ],
)

RANK_PROJECTS = (TWO_RANKS, DIVISIONS, TRL)
