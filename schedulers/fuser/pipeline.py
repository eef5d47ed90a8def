"""The backend's stages, in order. Users see their names in the report, and can exclude them by name."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from torch.fx import Graph, Node

from schedulers.fuser import aten, hiding, many_tensors, reduction_kinds, roundings, taking
from schedulers.fuser.buffers.overwriting import overwrite_inputs
from schedulers.fuser.inductor_fixes import (
    added_scatters,
    attention_strides,
    broadcasts,
    concatenations,
    crowded_scatters,
    dropout,
    early_casts,
    equal_casts,
    one_hot_scatters,
    padded_rows,
    pool_edges,
    product_order,
    residuals,
    short_sums,
    sine_tables,
    sizes,
    splits,
)
from schedulers.fuser.output_layer import stage as output_layer
from schedulers.fuser.pre_autograd import convolutions, norms, upsampling
from schedulers.fuser.reporting import origins
from schedulers.fuser.reporting.decisions import Change, Outcome
from schedulers.fuser.settings import Settings
from schedulers.fuser.visit import Visit
from schedulers.fuser.with_autograd import (
    logits,
    permutations,
    pooling,
    probabilities,
    row_picks,
    softmax_sums,
    stacks,
    temperatures,
    top_k,
)
from schedulers.torch_internals import compiling


class Stage(NamedTuple):
    name: str
    run: Callable[[Visit], Iterable[Node]]
    """Yields a node for each place that it changes."""
    needs_a_reduction: bool = False
    """A graph that has none is left as it is."""


# On Dynamo's graph, which has the calls that the model makes.
BEFORE_AUTOGRAD = (
    Stage("convolution_bias", convolutions.part_from_bias),
    Stage("upsampling", upsampling.repeat_elements),
    Stage("group_norm", norms.keep_layout),
    Stage("relu", norms.recompute_relu),
    Stage("max_pool", norms.save_offsets),
    Stage("channels_last", convolutions.keep_channels_last),
)
# On the graph of ATen ops as autograd made it, with the backward if there is one.
ON_THE_WHOLE = (Stage(output_layer.NAME, output_layer.put_in_slabs),)
# On the graph of ATen ops that has both the forward and the backward, if there is one.
WITH_AUTOGRAD = (
    Stage("losses", row_picks.spell_as_gathers),
    Stage("losses", temperatures.keep_one_form),
    Stage("losses", stacks.take_apart),
    Stage("losses", probabilities.work_out_once),
    Stage("losses", probabilities.flush_the_tiniest),
    Stage("losses", softmax_sums.add_up_in_the_forward),
    Stage("losses", logits.save_only_logits),
    Stage("top_k", top_k.spell_by_rank),
    Stage("permutations", permutations.look_up_in_reverse),
    Stage("pooling", pooling.forget_averaged_inputs),
    Stage("pooling", pooling.add_up_at_the_maxima),
    Stage("rounding", roundings.mark_across),
)
# On the forward, on the backward, or on a graph that needs no gradient.
AFTER_AUTOGRAD = (
    Stage(output_layer.NAME, output_layer.compile_slabs),
    Stage("dropout", dropout.keep_the_mask),
    Stage("attention_strides", attention_strides.note_strides),
    Stage("pool_edges", pool_edges.scale_short_windows),
    Stage("many_tensors", many_tensors.take_lists),
    Stage("one_hot_scatters", one_hot_scatters.spell_as_choices),
    Stage("crowded_scatters", crowded_scatters.spread_scatters),
    Stage("product_order", product_order.free_memory_first),
    Stage("equal_casts", equal_casts.merge_equal_casts, needs_a_reduction=True),
    Stage("early_casts", early_casts.cast_before_slicing, needs_a_reduction=True),
    Stage("rounding", roundings.mark_within, needs_a_reduction=True),
    Stage("sizes", sizes.take_from_inputs, needs_a_reduction=True),
    Stage("splits", splits.split_into_slices, needs_a_reduction=True),
    Stage("regions", taking.take_regions, needs_a_reduction=True),
    Stage("last_passes", taking.take_last_passes, needs_a_reduction=True),
    Stage(short_sums.NAME, short_sums.write_out_sums, needs_a_reduction=True),
    Stage("sine_tables", sine_tables.store_tables, needs_a_reduction=True),
    Stage("broadcasts", broadcasts.transpose_first, needs_a_reduction=True),
    Stage("residuals", residuals.store_sums, needs_a_reduction=True),
    Stage("concatenations", concatenations.join_costly_parts, needs_a_reduction=True),
    Stage(padded_rows.NAME, padded_rows.pad_rows, needs_a_reduction=True),
    # After the stages that merge equal nodes, which could make a scatter read what it writes.
    Stage("added_scatters", added_scatters.scatter_onto_terms),
    Stage("overwriting", overwrite_inputs, needs_a_reduction=True),
    Stage("rounding", roundings.have_inductor_round),
    Stage("attention_strides", attention_strides.keep_strides),
    Stage("splits", splits.join_unfollowed, needs_a_reduction=True),
)
# These act only on large tensors, and may change a result's last bit. So batch invariance leaves them out.
BY_SIZE = (output_layer.NAME, "last_passes", "sine_tables", "concatenations")
NAMES = tuple(dict.fromkeys(stage.name for stage in (*BEFORE_AUTOGRAD, *WITH_AUTOGRAD, *AFTER_AUTOGRAD)))
# Results can be wrong without these, so they act in excluded layers too.
SAFEGUARDS = ("dropout", "rounding", "attention_strides", "pool_edges")


def run(stages: Sequence[Stage], visit: Visit) -> list[Change]:
    settings, counts = visit.settings, Counter[tuple[str, str]]()
    for stage in stages:
        if settings.batch_invariant and stage.name in BY_SIZE:
            continue
        if stage.name not in settings.exclude and (visit.reductions or not stage.needs_a_reduction):
            with nullcontext() if stage.name in SAFEGUARDS else hiding.excluded_layers_hidden(visit):
                counts.update((stage.name, origins.layer_of(node)) for node in stage.run(visit))
            if settings.after_stage:
                settings.after_stage(stage.name, visit.graph)
    return [Change(*place, count) for place, count in counts.items()]


def after_autograd(graph: Graph, settings: Settings) -> Outcome:
    """Every reduction gets a finding, in the order of the graph."""
    listed = reduction_kinds.listed(graph)
    visit, promise = Visit(graph, settings, list(filter(aten.is_reduction, listed))), compiling.promise_in({})
    visit.findings |= hiding.findings(listed, visit)
    changes = [] if promise else run(AFTER_AUTOGRAD, visit)
    undecided = "the stage regions is excluded"
    if promise:
        undecided = f"our kernels do not keep the promise of Inductor's option {promise}"
    findings = [
        visit.findings.get(node.name)
        or origins.finding(
            [node], reason=undecided if aten.is_reduction(node) else "our kernels have no such reduction"
        )
        for node in listed
    ]
    # The reductions of one call, such as a softmax's two, share a finding.
    return Outcome(list({id(finding): finding for finding in findings}.values()), changes)
