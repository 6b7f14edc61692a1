"""Runs `icon` from a checkout: python cli.py --help"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent / "pipeline"))
    from icon_pipeline.commands import main

    main()
