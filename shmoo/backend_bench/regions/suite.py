"""The suite `regions`. `CASES["adaln/dit_xl"]` has a `function`, and `inputs(device, tiny=False)` for it."""

from shmoo.backend_bench.regions import definitions
from shmoo.backend_bench.regions.case import cases_of
from shmoo.backend_bench.regions.language.layers import GATED_RMS_NORM, ROUTERS
from shmoo.backend_bench.regions.language.losses import LOSSES, OUTPUT_LAYER
from shmoo.backend_bench.regions.language.optimizing import ADAFACTOR, CLIPPING
from shmoo.backend_bench.regions.language.quantizing import QUANTIZING

# Cases compile in this order. Clipping takes the longest, and the output layer the most memory.
_LANGUAGE = {
    "clipping": CLIPPING,
    **LOSSES,
    **ROUTERS,
    **QUANTIZING,
    "gated_rms_norm": GATED_RMS_NORM,
    "adafactor": ADAFACTOR,
    "output_layer": OUTPUT_LAYER,
}
REGIONS = definitions.REGIONS | _LANGUAGE
GROUPS = {
    "general": definitions.REGIONS,
    "language": _LANGUAGE,
    "losses": LOSSES,
    "routers": ROUTERS,
    "quantizing": QUANTIZING,
}
CASES = cases_of(REGIONS)
