"""Run `python train.py --help`."""

from semiseg.cli import main

if __name__ == "__main__":
    main()
