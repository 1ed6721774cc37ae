"""Applications: kernels with their inputs."""

from layoutevo.application.builtin import Builtin
from layoutevo.application.cuda import CudaProgram, Launch
from layoutevo.application.model import Application, ArrayInfo, Call, Origin, Step, parse_plan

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
