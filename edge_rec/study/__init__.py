"""A study goes from its file (study_file.py) to a plan (plan.py), which execute.py runs.

run.py chains the three, and request.py finds the study in the arguments of `edge-rec run`.
"""
