"""`python -m canter` is the `canter` command."""

from canter.cli import start

if __name__ == "__main__":
    start()
