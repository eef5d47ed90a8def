"""A fusion as JSON data: how it reaches a sweep's workers, its database, and a compiled graph."""

from typing import Any

from heuristics.problem.operand import INDEX
from schedulers.ir.fusion import Fusion
from schedulers.ir.pointwise import POINTWISE
from schedulers.ir.reducers import REDUCERS
from schedulers.ir.top_k import largest_keys
from schedulers.ir.value import SHARE, Reduction, Value, checked_name, index, index_axes


def to_data(fusion: Fusion) -> dict[str, Any]:
    numbers = {value: number for number, value in enumerate(fusion.values)}

    def detail(value: Value) -> Any:
        if value.op == "reduce":
            return [value.detail.reducer.name, value.detail.axis_set]
        return repr(value.detail) if value.op == "constant" else value.detail  # JSON has no infinity

    return {
        "name": fusion.name,
        "values": [
            [value.op, [numbers[arg] for arg in value.args], detail(value)] for value in fusion.values
        ],
        "outputs": [[name, numbers[value]] for name, value in fusion.outputs.items()],
    }


def from_data(data: Any) -> Fusion:
    """Details end up in generated source, so each is checked. Damaged data raises ValueError."""
    values: list[Value] = []
    try:
        for op, args, detail in data["values"]:
            values.append(_value(op, tuple(values[number] for number in args), detail))
        return Fusion(data["name"], **{name: values[number] for name, number in data["outputs"]})
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"this is no saved fusion ({error!r})") from None


def _value(op: str, args: tuple[Value, ...], detail: Any) -> Value:
    match op:
        case "input" | "scalar" if detail in (INDEX, SHARE):
            return Value(op, (), detail)
        case "input" if detail.startswith(INDEX):
            return index(*index_axes(detail))
        case "input" | "scalar" | "integer":
            return Value(op, (), checked_name(detail))
        case "constant":
            return Value(op, (), int(detail) if detail.removeprefix("-").isdigit() else float(detail))
        case "cast":
            return args[0].to(detail, saturate=len(args) == 1)
        case "view":
            return args[0].view(detail)
        case "reduce" if detail[0].startswith("top"):
            return Value(
                op, args, Reduction(largest_keys(int(detail[0].removeprefix("top"))), int(detail[1]))
            )
        case "gather":
            return args[0].gather(detail, args[1])
        case "roll":
            return args[0].roll(*detail)
        case "reduce":
            return Value(op, args, Reduction(REDUCERS[detail[0]], int(detail[1])))
        case "state":
            return Value(op, args, int(detail))
    POINTWISE[op].triton.format(*args)  # it is a known function, and has its arguments
    return Value(op, args)
