"""Explains a log, and prints the CPU seconds of each stage as JSON."""

import gc
import json
import sys
import time

gc.disable()
from trainmedic import api, commands  # noqa: E402, F401
from trainmedic.logs import catalogue, parsing, skim  # noqa: E402

gc.freeze()
gc.enable()
spent = {"loading": time.process_time()}


def time_stage(stage, owner, name):
    function = getattr(owner, name)
    spent.setdefault(stage, 0.0)

    def timed(*arguments):
        began = time.thread_time()
        result = function(*arguments)
        spent[stage] += time.thread_time() - began
        return result

    setattr(owner, name, timed)


time_stage("loading", catalogue, "read")
time_stage("searching", skim.KeywordFinder, "find")
time_stage("counting lines", skim, "_count_newlines")
time_stage("parsing", parsing, "parse")
api.explain(sys.argv[1])
print(json.dumps(spent | {"reading and the rest": time.process_time() - sum(spent.values())}))
