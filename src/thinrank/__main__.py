"""`python -m thinrank`."""

from thinrank.cli import main

main()
