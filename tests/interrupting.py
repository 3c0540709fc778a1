"""Ctrl-C at a chosen bytecode."""

import gc
import sys


def interrupted(step, call):
    """Run `call`, raising `KeyboardInterrupt` at its bytecode number `step`, in any function.

    Returns False if the call ends before that step.
    """
    left, previous = step, sys.gettrace()

    def trace(frame, event, _):
        nonlocal left
        frame.f_trace_opcodes = True
        if event == "opcode":
            left -= 1
            if left < 0:
                raise KeyboardInterrupt  # which also ends the tracing
        return trace

    gc.disable()  # a collection would run JAX's callback, which cannot pass an exception on
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
        gc.enable()
    return left < 0
