"""`python -m apr`."""

from apr.cli.main import main

main()
