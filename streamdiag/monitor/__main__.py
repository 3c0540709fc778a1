"""What a client runs to start its user's monitor: `python -m streamdiag.monitor [HOST]`.

The client names the host, since the machine's name may have changed since it chose the socket.
"""

import sys
from dataclasses import replace

from streamdiag.model.errors import StreamdiagError
from streamdiag.monitor.launch import serve
from streamdiag.monitor.settings import Settings
from streamdiag.store.home import Home

if __name__ == "__main__":
    try:
        serve(
            replace(Home(), host=sys.argv[1]) if sys.argv[1:] else Home(), Settings(on_demand=True)
        )
    except (StreamdiagError, OSError) as error:
        sys.exit(str(error))  # the client shows the log's last line
