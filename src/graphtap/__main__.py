"""`python -m graphtap`."""

from graphtap.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
