"""GPU kernels in the styles of tutorials and benchmark suites, unchanged and against fixes by hand."""
