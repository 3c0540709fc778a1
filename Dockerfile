FROM python:3.14-slim

COPY pyproject.toml README.md LICENSE /tmp/source/
COPY streamdiag /tmp/source/streamdiag
RUN pip install --no-cache-dir "/tmp/source[plot,netcdf]" && rm -r /tmp/source
COPY clients/cluster /examples

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 streamdiag \
    && install -d -o streamdiag -g streamdiag -m 700 /data /spool
USER 10001
ENV STREAMDIAG_HOME=/data NUMBA_CACHE_DIR=/data/numba PYTHONUNBUFFERED=1
WORKDIR /examples

EXPOSE 5557
CMD ["streamdiag", "serve", "--bind", "tcp://0.0.0.0:5557"]
