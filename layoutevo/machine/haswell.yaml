# Intel Xeon E5-2660 v3, with the figures of Swatman et al. (ICPE 2024).
caches:
  L1: {sets: 64, ways: 8, line: 64, latency: 4}
  L2: {sets: 512, ways: 8, line: 64, latency: 12}
  L3: {sets: 25600, ways: 16, line: 64, latency: 36}
memory: {latency: 200}
tlb_entries: 1024
