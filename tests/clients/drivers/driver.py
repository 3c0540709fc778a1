"""Works the Python client for the conformance test: a JSON order in, a JSON line out."""

import json
import sys
import time
import warnings

import numpy as np

import streamdiag as sd

KINDS = {
    sd.InputError: "input",
    sd.UndeliveredError: "undelivered",
    sd.MonitorError: "monitor",
    TimeoutError: "timeout",
}


class Driver:
    def start(self, name, names, chains, rule, **options):
        self.run = sd.start(name, names, chains, sd.Rule(**rule), **options)
        return self.run.id

    def open(self, name, **options):
        self.run = sd.open(name, **options)
        return self.run.names

    def rejoin(self, chain, start):
        self.run.chain(chain, start=start)

    def push(self, chain, file, columns, warmup=False, block=False, pause=0):
        handle, draws = self.run.chain(chain), np.fromfile(file).reshape(-1, columns)
        if block:
            return {"stop": handle.extend(draws, warmup), "count": len(draws)}
        for count, draw in enumerate(draws, 1):
            if handle.push(draw, warmup):
                return {"stop": True, "count": count}
            time.sleep(pause)
        return {"stop": False, "count": len(draws)}

    def flush(self):
        self.run.flush()

    def close(self):
        self.run.close()

    def wait(self, timeout=60):
        return self.run.wait(timeout).model_dump()

    def stop(self):
        return self.run.stop().model_dump()

    def events(self):
        return [event.type for event in self.run.events()]

    def draws(self, file, **options):
        self.run.draws(**options).tofile(file)


driver = Driver()
for line in sys.stdin:
    order = json.loads(line)
    with warnings.catch_warnings(record=True) as caught:
        try:
            reply = {"value": getattr(driver, order.pop("do"))(**order)}
        except tuple(KINDS) as error:
            kind = next(name for known, name in KINDS.items() if isinstance(error, known))
            reply = {"error": kind, "message": str(error)}
    print(json.dumps(reply | {"warnings": [str(each.message) for each in caught]}), flush=True)
