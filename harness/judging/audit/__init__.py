"""Turns what the audit's runs captured into the results of its checks. All of it is pure.

| In order | Module |
|---|---|
| What one run captured, and its episodes | `captures` |
| Which step each row of a batch is | `rows` |
| Which recording to play, and which of its values to edit | `edits` |
| How far the edits moved each step's gradient, and how far is significant | `responses` |
| The six checks of which value trains which step | `flow_checks` |
| The checks that need no edits | `direct_checks`, `discounts` |
| What the figure shows | `examples` |
| The statuses, and the verdict | `results` |
"""
