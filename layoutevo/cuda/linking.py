"""From PTX to machine code. The driver could do this, but not for PTX from a newer toolkit than its own."""

from collections.abc import Sequence

from layoutevo.errors import InputError, KernelError


def machine_code(
    texts: Sequence[str], architecture: str, options: Sequence[str] = (), libraries: Sequence[str] = ()
) -> bytes:
    """A cubin of some modules and static `libraries`, for an architecture such as `90`."""
    try:
        from cuda.bindings import nvjitlink

        flags = [f"-arch=sm_{architecture}", *options]
        linker = nvjitlink.create(len(flags), flags)
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"A GPU run needs nvJitLink and its Python bindings ({str(error).splitlines()[0]}). "
            "They come with layoutevo[cuda12] or layoutevo[cuda13]."
        ) from None
    try:
        for number, code in enumerate(text.rstrip("\0").encode() + b"\0" for text in texts):
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, code, len(code), f"module{number}")
        for path in libraries:
            nvjitlink.add_file(linker, nvjitlink.InputType.LIBRARY, path)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise KernelError(f"The kernel could not be assembled: {log.decode().strip(chr(0))[:600]}") from None
    finally:
        nvjitlink.destroy(linker)
