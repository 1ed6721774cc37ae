"""Errors whose message is written for the user."""


class LayoutevoError(Exception):
    """A run could not finish. The message names the cause and the remedy."""


class InputError(LayoutevoError, ValueError):
    """What the user gave cannot be used. The command line exits with status 2."""


class OutOfTime(BaseException):
    """The budget ran out while a kernel was being compiled. Like Ctrl-C, it passes through the compiler."""


class KernelError(InputError):
    """The kernel does not compile, raises, indexes out of range or does not end in time."""


def brief(value: object, limit: int = 70) -> str:
    """Quote the user's input in a message, cut to a readable length."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def out_of_range(kernel: str, array: str, shape: tuple[int, ...], axis: int, index: int) -> KernelError:
    return KernelError(
        f"The kernel {kernel} indexes {array} out of range: index {index} on axis {axis}, "
        f"and the shape is {shape}. Fix the kernel or its inputs."
    )
