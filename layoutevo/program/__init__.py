"""Applications: kernels with their inputs."""

from layoutevo.program.builtin import Builtin
from layoutevo.program.cuda import CudaProgram, Launch
from layoutevo.program.model import Application, ArrayInfo, Call, Origin, Step, parse_plan

__all__ = [
    "Application",
    "ArrayInfo",
    "Builtin",
    "Call",
    "CudaProgram",
    "Launch",
    "Origin",
    "Step",
    "parse_plan",
]
