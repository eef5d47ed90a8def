"""Which schedule to take. "How a pick is made" in the manual defines the terms. Read in this order:

scheduling   the entry points
regimes      names the problem's regime
inner        one function for each regime, which proposes a whole schedule
outer
groups
outer_tile   steps that outer and grouped regimes share: for any tile,
short        for few rows,
on_chip      and for an input that fits in registers
splits       steps that all regimes share: how many blocks share a result,
exchange     how those blocks meet,
residency    and what stays in registers
facts        the questions that rules ask about a problem
draft        a schedule in the making
solver       repairs a proposal that breaks a legality rule
invariance   one pick for batches of every size
repertoire   few picks for sizes that keep changing
refitting    a pick's grid, for another size
"""
