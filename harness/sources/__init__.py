"""Readers that turn stored runs, log files, result tables or W&B runs into a `Side`.

A side is the set of runs of one version in a comparison. Reading has two stages. First,
`sides.load_side` finds the runs, with their environments and seeds. Then `choice.choose_curves`
picks the metrics and reads their curves, which needs both sides.
"""
