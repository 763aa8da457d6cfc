"""printer.py RATE SIZE: prints SIZE MB in lines, at RATE MB/s or as fast as it can, and writes the rate it reached."""

import sys
import time
from pathlib import Path

LINE = "x" * 199 + "\n"
LINES_PER_MB = 10**6 // len(LINE)

rate, size = map(int, sys.argv[1:])
began = time.monotonic()
for megabytes in range(1, size + 1):
    for _ in range(LINES_PER_MB):
        sys.stdout.write(LINE)
    if rate:
        time.sleep(max(began + megabytes / rate - time.monotonic(), 0))
sys.stdout.flush()
Path("rate").write_text(str(size / (time.monotonic() - began)))
