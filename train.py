"""The `patchnet` command line, from a checkout: `python train.py --config fast --data.root photos`."""

from patchnet.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
