"""What a client runs to start its user's monitor: `python -m streamdiag.monitor`."""

from streamdiag.monitor.launch import serve
from streamdiag.monitor.settings import Settings
from streamdiag.store.home import Home

if __name__ == "__main__":
    serve(Home(), Settings(on_demand=True))
