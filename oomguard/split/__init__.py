"""Make the micro-batches of a split batch give what the whole batch would have, and check that they do.

`calls` records a call of the step, with the help of `trace` and `graph`. `formula` totals a number over the
calls, `weights` their gradients, and `join` all other values, each by its entry in the `rules`. `check` picks
rows, which `comparison` runs together and apart under the `observers`, with `stand_ins` for random numbers.
`mixing` and `draws` see what its numbers cannot show. `learn` derives the rules, and `findings` remembers the
verdicts.
"""
