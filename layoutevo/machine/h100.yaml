# NVIDIA H100 80GB HBM3, as `layoutevo machine --device gpu --calibrate` measured it.
caches:
  L1: {sets: 512, ways: 16, line: 32, latency: 30}
  L2: {sets: 102400, ways: 16, line: 32, latency: 260}
memory: {latency: 600}
gpu:
  multiprocessors: 132
  resident_warps: 64
  instruction: 2
  l1_line: 4
  l2_line: 6
  l2_sector: 4
  memory_line: 20
  memory_sector: 7
