"""The arguments and results of a plan's run."""

from typing import NamedTuple

from schedulers.planning.subject import Subject


class Signature(NamedTuple):
    """What a run takes and gives, as plain data that torch.compile can read."""

    inputs: list[str]
    outputs: dict[str, tuple[str, tuple[int, ...], tuple[int, ...]]]
    """The type, shape and strides of each."""
    scalars: list[str]

    @staticmethod
    def of(subject: Subject) -> "Signature":
        fusion, layouts = subject.fusion, {layout.name: layout for layout in subject.layouts}
        return Signature(
            inputs=[name for name in layouts if name in fusion.inputs],
            outputs={name: layouts[name][1:4] for name in fusion.outputs},
            scalars=[name for name in fusion.scalars if not name.startswith("_")],
        )
