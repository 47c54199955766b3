"""Makes `python -m ps` the same as the `shardwell` command."""

from ps.cli import main

if __name__ == "__main__":
    main()
