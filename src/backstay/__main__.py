"""`python -m backstay`."""

from backstay.cli.main import run

if __name__ == "__main__":
    run()
