"""Lets `python -m trainpipe` run the command line."""

from trainpipe.cli import main

if __name__ == "__main__":
    main()
