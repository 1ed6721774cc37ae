# AMD EPYC 7413, with the figures of Swatman et al. (ICPE 2024).
# Their text gives 7 for the L1 latency, but their data was computed with 4.
caches:
  L1: {sets: 64, ways: 8, line: 64, latency: 4}
  L2: {sets: 1024, ways: 8, line: 64, latency: 12}
  L3: {sets: 32768, ways: 16, line: 64, latency: 46}
memory: {latency: 200}
