"""`python -m oomguard` is the `oomguard` command."""

from oomguard.cli.main import main

if __name__ == "__main__":
    main()
