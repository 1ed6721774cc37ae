"""`python -m layoutevo`."""

from layoutevo.cli.entry import main

main()
