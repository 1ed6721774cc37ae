"""A step of a particle fluid: four kernels that use different, overlapping fields of one wide record.

`drift` and `heat` stream through the particles. `weigh` and `drag` also gather from each particle's partners,
which are drawn at random. Each kernel is written twice: for the records, and for an array for each field.
"""

import re
from collections import namedtuple
from typing import Any

import numpy as np
from numba import njit

import layoutevo as le
from layoutevo.program import Launch
from layoutevo.program.model import Device

USED = ("x", "y", "z", "vx", "vy", "vz", "ax", "ay", "az", "mass", "density", "energy", "pressure", "heating")
UNUSED = ("radius", "age", "metals", "dust", "spin_x", "spin_y", "spin_z", "potential", "birth", "opacity")
PARTICLE = np.dtype([(name, "f4") for name in USED + UNUSED])
PARTNERS = 2
STEP, ONE, GAS = np.float32(2**-7), np.float32(1), np.float32(0.4)
Columns = namedtuple("Columns", USED)  # type: ignore[misc]


@njit
def drift(P: np.ndarray) -> None:
    for p in P:
        p.x += STEP * p.vx
        p.y += STEP * p.vy
        p.z += STEP * p.vz


@njit
def weigh(P: np.ndarray, N: np.ndarray) -> None:
    for i in range(len(P)):
        p, total = P[i], P[i].mass
        for k in range(PARTNERS):
            q = P[N[i, k]]
            total += q.mass / (ONE + (q.x - p.x) ** 2 + (q.y - p.y) ** 2 + (q.z - p.z) ** 2)
        p.density = total


@njit
def heat(P: np.ndarray) -> None:
    for p in P:
        p.energy += STEP * p.heating
        p.pressure = GAS * p.density * p.energy


@njit
def drag(P: np.ndarray, N: np.ndarray) -> None:
    for i in range(len(P)):
        p = P[i]
        ax = ay = az = np.float32(0)
        for k in range(PARTNERS):
            q = P[N[i, k]]
            ax += q.density * (q.vx - p.vx)
            ay += q.density * (q.vy - p.vy)
            az += q.density * (q.vz - p.vz)
        p.ax, p.ay, p.az = ax, ay, az


@njit
def drift_by_field(P: Any) -> None:
    for i in range(len(P.x)):
        P.x[i] += STEP * P.vx[i]
        P.y[i] += STEP * P.vy[i]
        P.z[i] += STEP * P.vz[i]


@njit
def weigh_by_field(P: Any, N: np.ndarray) -> None:
    x, y, z, mass = P.x, P.y, P.z, P.mass
    for i in range(len(x)):
        total = mass[i]
        for k in range(PARTNERS):
            j = N[i, k]
            total += mass[j] / (ONE + (x[j] - x[i]) ** 2 + (y[j] - y[i]) ** 2 + (z[j] - z[i]) ** 2)
        P.density[i] = total


@njit
def heat_by_field(P: Any) -> None:
    for i in range(len(P.x)):
        P.energy[i] += STEP * P.heating[i]
        P.pressure[i] = GAS * P.density[i] * P.energy[i]


@njit
def drag_by_field(P: Any, N: np.ndarray) -> None:
    vx, vy, vz, density = P.vx, P.vy, P.vz, P.density
    for i in range(len(vx)):
        ax = ay = az = np.float32(0)
        for k in range(PARTNERS):
            j = N[i, k]
            ax += density[j] * (vx[j] - vx[i])
            ay += density[j] * (vy[j] - vy[i])
            az += density[j] * (vz[j] - vz[i])
        P.ax[i], P.ay[i], P.az[i] = ax, ay, az


# For each kernel: its two forms for the CPU, whether it gathers, and what the CUDA thread `i` does.
KERNELS = {
    "drift": (
        drift,
        drift_by_field,
        False,
        f"P(i).x += {STEP}f * P(i).vx, P(i).y += {STEP}f * P(i).vy, P(i).z += {STEP}f * P(i).vz;",
    ),
    "weigh": (
        weigh,
        weigh_by_field,
        True,
        f"""float total = P(i).mass;
    for (int k = 0; k < {PARTNERS}; k++) {{
        int j = N(i, k);
        float dx = P(j).x - P(i).x, dy = P(j).y - P(i).y, dz = P(j).z - P(i).z;
        total += P(j).mass / (1 + dx * dx + dy * dy + dz * dz);
    }}
    P(i).density = total;""",
    ),
    "heat": (
        heat,
        heat_by_field,
        False,
        f"""P(i).energy += {STEP}f * P(i).heating;
    P(i).pressure = {GAS}f * P(i).density * P(i).energy;""",
    ),
    "drag": (
        drag,
        drag_by_field,
        True,
        f"""float sx = 0, sy = 0, sz = 0;
    for (int k = 0; k < {PARTNERS}; k++) {{
        int j = N(i, k);
        sx += P(j).density * (P(j).vx - P(i).vx);
        sy += P(j).density * (P(j).vy - P(i).vy);
        sz += P(j).density * (P(j).vz - P(i).vz);
    }}
    P(i).ax = sx, P(i).ay = sy, P(i).az = sz;""",
    ),
}


def inputs(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The particles, and each one's partners."""
    rng = np.random.default_rng(0)
    particles = rng.random(count * len(USED + UNUSED), np.float32).view(PARTICLE)
    return particles, rng.integers(count, size=(count, PARTNERS), dtype=np.int32)


def calls(device: Device, P: Any, N: Any, by_field: bool = False) -> list[le.Call]:
    """One step of the program. With `by_field`, it works on a copy of each field that it uses."""
    columns = Columns(*(P[name].copy() for name in USED)) if by_field else None
    found = []
    for name, (on_records, on_columns, gathers, body) in KERNELS.items():
        if device == "cpu":
            found.append(le.Call(on_columns if by_field else on_records, (columns or P, *[N] * gathers)))
        else:
            found.append(_cuda_call(name, body, P, N if gathers else None, columns))
    return found


def _cuda_call(name: str, body: str, P: np.ndarray, N: np.ndarray | None, columns: Any) -> le.Call:
    arrays = {"Particle* P": P}
    if columns:
        fields = dict.fromkeys(re.findall(r"P\(\w\)\.(\w+)", body))
        arrays = {f"float* P_{field}": getattr(columns, field) for field in fields}
        body = re.sub(r"P\((\w)\)\.(\w+)", r"P_\2(\1)", body)
    if N is not None:
        arrays["const int* N"] = N
    source = f"""
struct Particle {{ float {", ".join(USED + UNUSED)}; }};
extern "C" __global__ void {name}({", ".join(arrays)}, int count) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    {body}
}}
"""
    launch = Launch.covering(name, P.shape)
    return le.Call(
        le.CudaKernel(source, name), (launch.grid, launch.block, (*arrays.values(), np.int32(len(P))))
    )
