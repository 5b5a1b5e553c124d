"""Words for what `plot` noticed."""

from harness.base.text import counted, listing

WORDS = {
    "few_seeds": lambda seeds, enough: (
        f"Warning: with as few as {counted(seeds, 'seed')}, bootstrap intervals are too narrow. "
        f"Trust them with {enough} or more. For a verdict, use `curvediff compare`."
    ),
    "not_drawn": lambda side, case, runs: f"Left out of {side} on {case}: {listing(runs, 3)}.",
    "not_aggregated": "The summaries leave out {cases}, where a side has no runs, or the sides "
    "have no steps in common.",
    "scored_where_shortest_ends": "The sides' lengths differ on {cases}. Final scores are taken "
    "where the shortest run ends.",
}
