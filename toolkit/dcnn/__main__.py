"""`python -m dcnn`, for launchers such as torchrun that take a module."""

import sys

from dcnn_launcher import main

if __name__ == "__main__":
    sys.exit(main())
