# A monitor and four samplers that exit at the verdict. See docs/clusters.md.
name: streamdiag

x-sampler: &sampler
  build: .
  init: true
  environment:
    STREAMDIAG_MONITOR: /data/monitor.json
    STREAMDIAG_HOME: /spool # draws wait here while the monitor is away
  volumes:
    - runs:/data:ro
    - spool:/spool
  depends_on:
    start:
      condition: service_completed_successfully

services:
  monitor:
    build: .
    init: true
    hostname: monitor # goes into the connection file, and into each run as its owner
    command: [streamdiag, serve, --bind, "tcp://0.0.0.0:5557"]
    restart: unless-stopped
    volumes:
      - runs:/data
    healthcheck:
      test: [CMD, streamdiag, connection, --monitor, /data/observer.json]
      interval: 10s
      timeout: 15s
      start_period: 30s

  start:
    <<: *sampler
    command: [python, one_chain.py, --start, "4"]
    depends_on:
      monitor:
        condition: service_healthy

  chain-0:
    <<: *sampler
    command: [python, one_chain.py, --chain, "0"]
  chain-1:
    <<: *sampler
    command: [python, one_chain.py, --chain, "1"]
  chain-2:
    <<: *sampler
    command: [python, one_chain.py, --chain, "2"]
  chain-3:
    <<: *sampler
    command: [python, one_chain.py, --chain, "3"]

volumes:
  runs:
  spool:
