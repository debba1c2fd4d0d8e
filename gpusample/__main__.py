"""`python -m gpusample`."""

import sys

from gpusample.cli import main

if __name__ == "__main__":
    sys.exit(main())
