"""`python -m eigh_autotune` is `eigh-tune`."""

from eigh_autotune.cli import main

if __name__ == "__main__":
    main()
