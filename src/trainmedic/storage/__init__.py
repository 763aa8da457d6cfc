"""The run folder.

run_folder  `RunFolder`, which reads and writes each file; start here
layout      the names of the files, and which of those in a folder are ours
claims      which of several runs in one folder has its top
files       one file: bounded JSON in, atomic replacement out
sharing     who may read the files
"""

from pathlib import Path

DEFAULT_PARENT = Path("trainmedic-runs")
