# ruff: noqa: F403
"""The functions that generated kernels call. A kernel imports all the public names here.

Where Triton's interpreter is slow or wrong, it gets a plain Python form with the same meaning.
"""

from schedulers.codegen.device_library.cluster_words import *
from schedulers.codegen.device_library.control import *
from schedulers.codegen.device_library.conversions import *
from schedulers.codegen.device_library.flags import *
from schedulers.codegen.device_library.functions import *
from schedulers.codegen.device_library.interpreter import *
from schedulers.codegen.device_library.lanes import *
from schedulers.codegen.device_library.realigning import *
from schedulers.codegen.device_library.shared_runs import *
from schedulers.codegen.device_library.shared_tiles import *
from schedulers.codegen.device_library.tagged_words import *
from schedulers.codegen.device_library.tangents import *
