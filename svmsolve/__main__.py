"""The entry point of `python -m svmsolve`."""

from svmsolve.cli import main

if __name__ == "__main__":
    main(prog_name="svmsolve")
