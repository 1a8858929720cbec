"""`python -m edge_rec` is the `edge-rec` command."""

from edge_rec.cli.main import main

main()
