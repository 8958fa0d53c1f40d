"""`python -m gpukit`."""

import sys

from gpukit.cli import main

if __name__ == "__main__":
    sys.exit(main())
