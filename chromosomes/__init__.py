"""The catalogue: result files named `APPLICATION.MACHINE.json`, made by `experiments/catalogue.py`."""
