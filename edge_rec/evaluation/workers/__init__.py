"""Workers serve a model during an evaluation, on this machine or on a Dask cluster."""
