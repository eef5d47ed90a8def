"""Which schedule to take. "How a pick is made" in the manual defines the terms. Read in this order:

scheduling   the entry points
views        how the data is read: grouped, peeled or as it lies
regimes      names the problem's regime. Each regime's function proposes a whole schedule:
inner          rows
staged         rows of an odd width, through shared memory
small          columns so short that they need no exchange through the L2
on_chip        columns that fit in registers
outer          all other columns
groups         columns that merge into groups, beyond what `on_chip` takes
outer_tile   steps that the regimes of columns share
splits       steps that all regimes share: how many blocks share a result,
exchange       how those blocks meet,
clusters       whether they are a cluster,
residency      what stays on chip,
pipelines      and what is loaded ahead
facts        the questions that rules ask about a problem
draft        a schedule in the making
solver       repairs a proposal that breaks a legality rule
invariance   one pick for batches of every size
repertoire   few picks for sizes that keep changing
refitting    a pick's grid, for another size

All of them count tiles and steps with `model/geometry.py`, and registers with `model/resources.py`.
"""
