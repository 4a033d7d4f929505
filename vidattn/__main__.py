"""`python -m vidattn`"""

from vidattn.cli.commands import main

if __name__ == "__main__":
    main()
