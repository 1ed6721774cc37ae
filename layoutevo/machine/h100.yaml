# NVIDIA H100 80GB HBM3, as `layoutevo machine --device gpu --calibrate` measured it.
# The GPU model prices throughput, and does not use the latencies.
caches:
  L1: {sets: 512, ways: 16, line: 32, latency: 30}
  L2: {sets: 102400, ways: 16, line: 32, latency: 260}
memory: {latency: 600}
gpu:
  multiprocessors: 132
  resident_warps: 64
  instruction: 1.42
  l1_pass: 3.83
  l2_span: 4.36
  l2_sector: 2.63
  memory_page: 26.78
  memory_sector: 4.21
