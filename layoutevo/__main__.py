"""`layoutevo` and `python -m layoutevo`. On another system, even importing the commands could fail."""

import sys

from layoutevo.errors import InputError
from layoutevo.systems import require_a_supported_system


def main() -> None:
    try:
        require_a_supported_system()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    from layoutevo.cli import entry

    entry.main()


if __name__ == "__main__":
    main()
