"""Programs: calls of kernels over buffers."""

from layoutevo.program.buffer import Buffer, Field, parse_plan
from layoutevo.program.builtin import Builtin
from layoutevo.program.cuda import CudaProgram, Launch
from layoutevo.program.model import Call, Device, Origin, Program, Signature, Step
from layoutevo.program.places import Place, PlaceKind

__all__ = [
    "Buffer",
    "Builtin",
    "Call",
    "CudaProgram",
    "Device",
    "Field",
    "Launch",
    "Origin",
    "Place",
    "PlaceKind",
    "Program",
    "Signature",
    "Step",
    "parse_plan",
]
