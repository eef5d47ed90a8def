"""Runs in a process without TRITON_INTERPRET."""

from tests.schedulers.compile_tasks import compiled


def sass(code, phases):
    return compiled(code, phases).asm["sass"]
