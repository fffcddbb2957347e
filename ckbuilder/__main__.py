"""`python -m ckbuilder`."""

from ckbuilder.cli import main

if __name__ == "__main__":
    main()
