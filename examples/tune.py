"""`vidattn tune` for the demo model. It takes the same flags."""

import sys

from vidattn.cli import main

if __name__ == "__main__":
    main(["tune", "--model", "demo", "--output", "outputs/tuned.yaml", *sys.argv[1:]])
